add_subdirectory(data/formats)
add_subdirectory(results/report)

millrace_add_library(millrace_experiments
  SOURCES
    cli/command_line.cpp
    cli/config_file.cpp
    cli/console.cpp
    cli/flag_list.cpp
    cli/parsers.cpp
    cli/process.cpp
    cli/table.cpp
    data/batch.cpp
    data/dataset.cpp
    data/device_images.cpp
    data/sampler.cpp
    data/tensors.cpp
    results/metrics.cpp
    results/report_files.cpp
    results/run_folder.cpp
    results/summary.cpp
    results/terminal.cpp
    training/comparison.cpp
    training/errands.cpp
    training/evaluation.cpp
    training/experiment.cpp
    training/loop.cpp
    training/network.cpp
    training/pipeline_options.cpp
    training/planning.cpp
    training/run.cpp
    training/saved_run.cpp
    training/task.cpp
    training/weights.cpp
    programs/balance.cpp
    programs/compare.cpp
    programs/eval.cpp
    programs/membership.cpp
    programs/predictions.cpp
    programs/program.cpp
    programs/speedup.cpp
    programs/train.cpp
    programs/timing/balance_report.cpp
    programs/timing/balance_study.cpp
    programs/timing/throughput.cpp
    programs/timing/workload.cpp
  DEPENDS
    millrace::millrace millrace_datasets millrace_models millrace_report
    CLI11::CLI11 yaml-cpp::yaml-cpp millrace_fmt nlohmann_json::nlohmann_json)

millrace_unity(millrace_experiments)

foreach(program IN ITEMS train compare eval balance speedup)
  millrace_add_binary(millrace-${program} SOURCES programs/main.cpp DEPENDS millrace_experiments)
  target_compile_definitions(millrace-${program} PRIVATE
    MILLRACE_PROGRAM=${program} MILLRACE_BODY=run_${program})
endforeach()
