# From a profile to a plan, without libtorch.
millrace_add_library(millrace_solver
  SOURCES
    solve/advice.cpp
    solve/calibration.cpp
    solve/forecast.cpp
    solve/piece.cpp
    solve/profile_json.cpp
    solve/scenario.cpp
    solve/search.cpp
    solve/solver.cpp
    solve/strategies.cpp
  DEPENDS millrace_schedule)
millrace_unity(millrace_solver)

millrace_add_library(millrace_partition
  SOURCES
    balance.cpp
    contest.cpp
    council.cpp
    hypothesis.cpp
    measure/footprint.cpp
    measure/layout.cpp
    measure/links.cpp
    measure/pass_timer.cpp
    measure/peak_memory.cpp
    measure/profiler.cpp
    measure/rehearsal.cpp
    measure/scratch_state.cpp
    measure/trial.cpp
    measure/watched_allocator.cpp
    planner.cpp
    race.cpp
    survey.cpp
    variants.cpp
  DEPENDS millrace_solver millrace_runtime)
millrace_unity(millrace_partition)
