millrace_add_library(millrace_fmt SOURCES util/fmt.cpp DEPENDS millrace::fmt_headers)

# Plans, schedules and traces are plain data, and do without libtorch.
millrace_add_library(millrace_schedule
  SOURCES
    plan/cut.cpp
    plan/json_fields.cpp
    plan/plan_json.cpp
    schedule/action.cpp
    schedule/agenda.cpp
    schedule/checker.cpp
    schedule/delayed.cpp
    schedule/exchanges.cpp
    schedule/flush.cpp
    schedule/gpipe.cpp
    schedule/history.cpp
    schedule/interleaved.cpp
    schedule/one_f_one_b.cpp
    schedule/partime.cpp
    schedule/schedule.cpp
    schedule/simulator.cpp
    schedule/zero_bubble.cpp
    trace/merge.cpp
    trace/trace.cpp
  DEPENDS millrace_fmt nlohmann_json::nlohmann_json)
millrace_unity(millrace_schedule)

add_subdirectory(io)
add_subdirectory(kernels)

if(MILLRACE_WITH_CUDA)
  set(backend_sources
    device/cuda/cuda_backend.cpp device/cuda/cuda_graph.cpp device/cuda/nccl_circle.cpp
    device/cuda/nccl_wire.cpp)
  set(backend_libraries millrace::torch_cuda)
else()
  set(backend_sources device/no_cuda.cpp)
endif()

millrace_add_library(millrace_runtime
  SOURCES
    ${backend_sources}
    checkpoint/manifest.cpp
    checkpoint/store.cpp
    device/all_reduce.cpp
    device/backend.cpp
    device/courier.cpp
    device/cpu_load.cpp
    device/cpu_quota.cpp
    device/devices.cpp
    device/route.cpp
    device/spin_limiter.cpp
    device/stopwatch.cpp
    device/system.cpp
    device/threads.cpp
    engine/blueprint.cpp
    engine/chunk.cpp
    engine/chunk_capture.cpp
    engine/chunk_state.cpp
    engine/collector.cpp
    engine/crew.cpp
    engine/crew_state.cpp
    engine/engine.cpp
    engine/engine_checkpoint.cpp
    engine/gradients.cpp
    engine/inbox.cpp
    engine/intake.cpp
    engine/learner.cpp
    engine/ledger.cpp
    engine/outlet.cpp
    engine/pipeline.cpp
    engine/post.cpp
    engine/reduction.cpp
    engine/replay.cpp
    engine/seating.cpp
    engine/setup.cpp
    engine/tape.cpp
    engine/versions.cpp
    engine/worker.cpp
    model/autocast.cpp
    model/graph.cpp
    model/layer.cpp
    model/loss.cpp
    model/loss_checks.cpp
    model/random.cpp
    model/run.cpp
    model/sharing.cpp
    model/stand_ins.cpp
    model/value.cpp
    model/weights.cpp
    optim/settings.cpp
    optim/updater.cpp
    optim/updater_state.cpp
    ranks/address.cpp
    ranks/agreement.cpp
    ranks/gloo.cpp
    ranks/launch.cpp
    ranks/letter.cpp
    ranks/line.cpp
    ranks/rendezvous.cpp
    ranks/world.cpp
    remote/connection.cpp
    remote/ferry.cpp
    remote/follower.cpp
    remote/followers.cpp
    remote/liaison.cpp
    remote/mail.cpp
  DEPENDS millrace_io millrace_kernels millrace_schedule millrace::torch ${backend_libraries}
    ${CMAKE_DL_LIBS}
  WITH_VERSION)
millrace_unity(millrace_runtime)

# Apart, because TorchScript's headers are slow to compile and the sanitizers' tests do without.
millrace_add_library(millrace_script SOURCES script/load_script.cpp DEPENDS millrace_runtime)
target_compile_options(millrace_script PRIVATE -O1)

# See ranks/gloo.cpp.
foreach(header IN ITEMS algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT no_gloo/gloo/${header} CONTENT "")
endforeach()
target_include_directories(millrace_runtime PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/no_gloo")
