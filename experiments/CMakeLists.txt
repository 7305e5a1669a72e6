add_subdirectory(datasets)
add_subdirectory(report)

millrace_add_library(millrace_experiments
  SOURCES
    cli/combinations.cpp
    cli/config_file.cpp
    cli/console.cpp
    cli/flag_list.cpp
    cli/flags.cpp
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
    output/json.cpp
    output/metrics.cpp
    output/report_files.cpp
    output/run_folder.cpp
    output/summary.cpp
    output/table.cpp
    output/text.cpp
    ranks/errands.cpp
    ranks/membership.cpp
    timing/balance_report.cpp
    timing/balance_study.cpp
    timing/throughput.cpp
    timing/workload.cpp
    training/comparison.cpp
    training/evaluation.cpp
    training/experiment.cpp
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
    millrace::millrace millrace_datasets millrace_io millrace_models millrace_report
    CLI11::CLI11 yaml-cpp::yaml-cpp fmt::fmt-header-only nlohmann_json::nlohmann_json)

millrace_unity(millrace_experiments)

millrace_add_binary(millrace-train SOURCES train.cpp DEPENDS millrace_experiments)
millrace_add_binary(millrace-compare SOURCES compare.cpp DEPENDS millrace_experiments)
millrace_add_binary(millrace-eval SOURCES eval.cpp DEPENDS millrace_experiments)
millrace_add_binary(millrace-balance SOURCES balance.cpp DEPENDS millrace_experiments)
millrace_add_binary(millrace-speedup SOURCES speedup.cpp DEPENDS millrace_experiments)
