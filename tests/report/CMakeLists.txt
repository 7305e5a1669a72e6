millrace_add_tests(report_tests
  SOURCES drawing_test.cpp events_test.cpp page_test.cpp
  DEPENDS millrace_results)
millrace_unity(report_tests)
