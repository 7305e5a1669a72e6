add_subdirectory(cli)
add_subdirectory(data/formats)
add_subdirectory(results)

millrace_add_library(millrace_experiments
  SOURCES
    data/batch.cpp
    data/dataset.cpp
    data/device_images.cpp
    data/sampler.cpp
    data/tensor_rows.cpp
    data/tensors.cpp
    training/batch_loader.cpp
    training/comparison.cpp
    training/other_ranks.cpp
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
    programs/eval.cpp
    programs/membership.cpp
    programs/program.cpp
    programs/speedup.cpp
    programs/train.cpp
    programs/timing/balance_report.cpp
    programs/timing/balance_study.cpp
    programs/timing/workload.cpp
  DEPENDS millrace_datasets millrace_results millrace_fmt nlohmann_json::nlohmann_json)

millrace_unity(millrace_experiments)

foreach(program IN ITEMS train compare eval balance speedup)
  millrace_add_binary(millrace-${program} SOURCES programs/main.cpp DEPENDS millrace_experiments)
  target_compile_definitions(millrace-${program} PRIVATE
    MILLRACE_PROGRAM=${program} MILLRACE_BODY=run_${program})
endforeach()
