millrace_add_library(millrace_test_support
  SOURCES audit.cpp checks.cpp net.cpp race_detector.cpp ranks.cpp recording.cpp reference.cpp
  DEPENDS millrace_partition GTest::gmock)
target_compile_options(millrace_test_support PRIVATE -O1)
millrace_unity(millrace_test_support)
