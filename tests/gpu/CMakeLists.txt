millrace_add_tests(millrace-gpu-tests
  SOURCES layers_test.cpp links_test.cpp DEPENDS millrace_test_support LABELS gpu)
millrace_unity(millrace-gpu-tests)

# So that these tests do not rot on machines where they are skipped.
add_test(NAME gpu-tests-on-the-cpu
  COMMAND millrace-gpu-tests --gtest_filter=GpuLayers.*:*/events)
set_tests_properties(gpu-tests-on-the-cpu PROPERTIES
  TIMEOUT ${MILLRACE_TEST_TIMEOUT} ENVIRONMENT MILLRACE_GPU_TESTS_ON_CPU=1)
