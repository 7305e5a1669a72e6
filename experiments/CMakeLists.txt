add_subdirectory(datasets)
add_subdirectory(report)

millrace_add_library(millrace_experiments
  SOURCES
    cli/combinations.cpp
    cli/config_file.cpp
    cli/console.cpp
    cli/flag_list.cpp
    cli/flags.cpp
    cli/help.cpp
    cli/parsers.cpp
    cli/process.cpp
    cli/program.cpp
    cli/progress.cpp
    data/batch.cpp
    data/corpus.cpp
    data/device_images.cpp
    data/normalization.cpp
    data/stream.cpp
    data/tensors.cpp
    output/folder_lock.cpp
    output/groups.cpp
    output/json.cpp
    output/metrics.cpp
    output/predictions.cpp
    output/report_files.cpp
    output/resumable.cpp
    output/run_folder.cpp
    output/summary.cpp
    output/table.cpp
    output/text.cpp
    programs/balance.cpp
    programs/compare.cpp
    programs/eval.cpp
    programs/speedup.cpp
    programs/train.cpp
    ranks/errands.cpp
    ranks/membership.cpp
    timing/balance_report.cpp
    timing/balance_study.cpp
    timing/throughput.cpp
    timing/workload.cpp
    training/baseline_threads.cpp
    training/comparison.cpp
    training/evaluation.cpp
    training/experiment.cpp
    training/freezing.cpp
    training/initial_weights.cpp
    training/loader.cpp
    training/loop.cpp
    training/losses.cpp
    training/lr_schedule.cpp
    training/model.cpp
    training/pipeline_options.cpp
    training/planning.cpp
    training/resumption.cpp
    training/run.cpp
    training/saved_run.cpp
    training/task.cpp
    training/weights_metadata.cpp
  DEPENDS
    millrace::millrace millrace_datasets millrace_models millrace_report
    CLI11::CLI11 yaml-cpp::yaml-cpp millrace_fmt nlohmann_json::nlohmann_json)

millrace_unity(millrace_experiments)

foreach(program IN ITEMS train compare eval balance speedup)
  millrace_add_binary(millrace-${program} SOURCES main.cpp DEPENDS millrace_experiments)
  target_compile_definitions(millrace-${program} PRIVATE
    MILLRACE_PROGRAM=${program} MILLRACE_BODY=run_${program})
endforeach()
