# From a profile to a plan, without libtorch.
millrace_add_library(millrace_solver
  SOURCES
    solve/advice.cpp
    solve/calibration.cpp
    solve/candidate.cpp
    solve/chunk_cost.cpp
    solve/cost_model.cpp
    solve/profile_json.cpp
    solve/search.cpp
    solve/solver.cpp
  DEPENDS millrace_schedule)
millrace_unity(millrace_solver)

millrace_add_library(millrace_partition
  SOURCES
    measure/context.cpp
    measure/dry_run.cpp
    measure/footprint.cpp
    measure/layout.cpp
    measure/links.cpp
    measure/profiler.cpp
    measure/timed_run.cpp
    measure/watched_allocator.cpp
    autotune.cpp
    benchmark_cuts.cpp
    candidates.cpp
    plan_from_profile.cpp
    planner.cpp
    profile_cluster.cpp
  DEPENDS millrace_solver millrace_runtime)
millrace_unity(millrace_partition)
