millrace_add_tests(millrace-runtime-tests
  SOURCES
    audit_test.cpp
    checkpoint_test.cpp
    compiled_property_test.cpp
    compiled_test.cpp
    cuts_test.cpp
    deferred_test.cpp
    determinism_test.cpp
    devices_test.cpp
    failures_test.cpp
    gpu_costs_test.cpp
    gradients_test.cpp
    graphs_test.cpp
    kernels_test.cpp
    late_labels_test.cpp
    launch_test.cpp
    losses_test.cpp
    memory_test.cpp
    model_test.cpp
    modules_test.cpp
    online_test.cpp
    pipeline_test.cpp
    plan_test.cpp
    property_test.cpp
    ranks_test.cpp
    replicas_test.cpp
    rules_test.cpp
    schedule_test.cpp
    trace_test.cpp
    v_shaped_test.cpp
    weights_test.cpp
  DEPENDS millrace_test_support
  EXCEPT Ranks.*)
millrace_unity(millrace-runtime-tests)
# See tests/support/vector_widths.h. The warning is about passing vectors wider than the registers.
millrace_add_microkernels(millrace-runtime-tests portable4 4 -O1)
millrace_add_microkernels(millrace-runtime-tests portable16 16 -O1 -Wno-psabi)

set(across_processes Ranks.* DeferredWeights.* LoadingRows.* */VShaped.* */Replicas.* *Crossing.* Property.* Online.* LateLabels.*
  */BadGradient.* */Rule.HoldsAtEveryCut* */Rule.HoldsForStreams* */Rule.HoldsWhenTheBatch*
  */Rule.HoldsWithEachStageFrozen* */Accumulation.Clips* */Accumulation.SumsATied*
  */Accumulation.TrainsOneModule*)
list(JOIN across_processes : across_processes)
millrace_add_test_run(runtime-tests-in-three-processes millrace-runtime-tests "${across_processes}")
set_tests_properties(runtime-tests-in-three-processes PROPERTIES
  ENVIRONMENT MILLRACE_TEST_RANKS=3 COST 100)
