millrace_add_library(millrace_fmt SOURCES util/fmt.cpp DEPENDS millrace::fmt_headers)

# The part of util/ that does without libtorch.
millrace_add_library(millrace_util
  SOURCES util/file.cpp util/interrupt.cpp util/json_fields.cpp
  DEPENDS millrace_fmt nlohmann_json::nlohmann_json)

# Plans, schedules and traces are plain data, and do without libtorch.
millrace_add_library(millrace_schedule
  SOURCES
    schedule/action.cpp
    schedule/checker.cpp
    schedule/delayed.cpp
    schedule/flush.cpp
    schedule/gpipe.cpp
    schedule/history.cpp
    schedule/interleaved.cpp
    schedule/one_f_one_b.cpp
    schedule/partime.cpp
    schedule/plans.cpp
    schedule/schedule.cpp
    schedule/simulator.cpp
    schedule/step_program.cpp
    schedule/trace.cpp
    schedule/v_half.cpp
    schedule/zbv.cpp
    schedule/zero_bubble.cpp
  DEPENDS millrace_util)
millrace_unity(millrace_schedule)

add_subdirectory(kernels)

if(MILLRACE_WITH_CUDA)
  set(backend_sources
    device/cuda/cuda_backend.cpp device/cuda/cuda_graph.cpp device/cuda/nccl_communicator.cpp
    device/cuda/nccl_process_group.cpp)
  set(backend_libraries millrace::torch_cuda)
else()
  set(backend_sources device/no_cuda.cpp)
endif()

millrace_add_library(millrace_runtime
  SOURCES
    ${backend_sources}
    util/safetensors.cpp
    util/tensors.cpp
    device/backend.cpp
    device/cpu.cpp
    device/devices.cpp
    device/stopwatch.cpp
    device/threads.cpp
    comm/agreement.cpp
    comm/comm_thread.cpp
    comm/connection.cpp
    comm/control_channel.cpp
    comm/gloo.cpp
    comm/launch.cpp
    comm/packet.cpp
    comm/peer_link.cpp
    comm/rendezvous.cpp
    comm/route.cpp
    comm/serialize.cpp
    comm/world.cpp
    model/autograd.cpp
    model/deferred.cpp
    model/layers.cpp
    model/losses.cpp
    model/parameter_replicas.cpp
    model/random.cpp
    model/run.cpp
    model/sequential.cpp
    model/sharing.cpp
    model/weights.cpp
    compile/executable.cpp
    compile/execution.cpp
    compile/fusion.cpp
    compile/graph.cpp
    compile/libtorch_step.cpp
    compile/lowering.cpp
    compile/memory_plan.cpp
    compile/recorder.cpp
    compile/rewrites.cpp
    compile/steps.cpp
    compile/view.cpp
    stage/chunk_state.cpp
    stage/compilation.cpp
    stage/compiled_executor.cpp
    stage/eager_executor.cpp
    stage/gradients.cpp
    stage/graph_executor.cpp
    stage/optimizer_settings.cpp
    stage/stage_optimizer.cpp
    stage/updater.cpp
    stage/weight_stash.cpp
    engine/checkpoint_store.cpp
    engine/chunk.cpp
    engine/control_client.cpp
    engine/control_server.cpp
    engine/engine.cpp
    engine/inbox.cpp
    engine/job_tracker.cpp
    engine/local_transport.cpp
    engine/microbatch.cpp
    engine/output_gatherer.cpp
    engine/pipeline.cpp
    engine/pipeline_spec.cpp
    engine/placement.cpp
    engine/reduction.cpp
    engine/remote_transport.cpp
    engine/resolved_options.cpp
    engine/result_merger.cpp
    engine/router.cpp
    engine/state_transfer.cpp
    engine/worker.cpp
    engine/worker_group.cpp
  DEPENDS millrace_kernels millrace_schedule millrace::torch ${backend_libraries}
    ${CMAKE_DL_LIBS}
  WITH_VERSION)
millrace_unity(millrace_runtime)

millrace_add_library(millrace_graph
  SOURCES model/graph/load_model.cpp model/graph/operators.cpp model/graph/program.cpp
  DEPENDS millrace_runtime)
millrace_unity(millrace_graph)

# Apart, because TorchScript's headers are slow to compile and the sanitizers' tests do without.
millrace_add_library(millrace_script
  SOURCES model/torchscript/load_script.cpp DEPENDS millrace_runtime)
target_compile_options(millrace_script PRIVATE -O1)

# See comm/gloo.cpp.
foreach(header IN ITEMS algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT no_gloo/gloo/${header} CONTENT "")
endforeach()
target_include_directories(millrace_runtime PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/no_gloo")
