# The functions that declare tests. Loading libtorch takes about a second, so a CTest test is a
# whole program. Each writes its cases to <build>/test-results/<name>.xml for ./dev test to count.

set(MILLRACE_TEST_RESULTS "${PROJECT_BINARY_DIR}/test-results")
set(MILLRACE_TEST_TIMEOUT 900 CACHE STRING "Seconds that one test program may run")
find_program(MILLRACE_PYTHON NAMES python3 python DOC "Python with torch, and pytest for tests")

add_library(millrace_test_main STATIC "${CMAKE_CURRENT_LIST_DIR}/test_main.cpp")
target_compile_options(millrace_test_main PRIVATE ${MILLRACE_WARNINGS})
target_link_libraries(millrace_test_main PUBLIC GTest::gmock GTest::gtest)

# A run of those cases of a GoogleTest program that match the filter.
function(millrace_add_test_run name program filter)
  add_test(NAME ${name} COMMAND ${program} "--gtest_filter=${filter}"
    "--gtest_output=xml:${MILLRACE_TEST_RESULTS}/${name}.xml")
  set_tests_properties(${name} PROPERTIES TIMEOUT ${MILLRACE_TEST_TIMEOUT} SKIP_RETURN_CODE 77)
endfunction()

# millrace_add_tests(<name> SOURCES <files> [DEPENDS <targets>] [LABELS <labels>] [WITH_VERSION]
#                    [EXCEPT <filter of the cases that have a run of their own>])
#
# A GoogleTest program in <build>/bin, with main() and GoogleMock supplied.
function(millrace_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WITH_VERSION" "EXCEPT" "SOURCES;DEPENDS;LABELS")
  if(arg_WITH_VERSION)
    list(APPEND arg_UNPARSED_ARGUMENTS WITH_VERSION)
  endif()
  millrace_add_binary(${name} ${arg_UNPARSED_ARGUMENTS}
    SOURCES ${arg_SOURCES} DEPENDS ${arg_DEPENDS} millrace_test_main)
  # Optimising a test's own code costs far more time than it saves.
  target_compile_options(${name} PRIVATE -O0)
  millrace_add_test_run(${name} ${name} "*-${arg_EXCEPT}")
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}")
endfunction()

# millrace_add_python_test(<name> SCRIPT <file or folder>)
#
# A pytest run. MILLRACE_BIN in its environment is the folder of the built programs.
function(millrace_add_python_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SCRIPT" "")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SCRIPT)
    message(FATAL_ERROR "${name}: expected SCRIPT <file or folder>")
  endif()
  get_filename_component(script "${arg_SCRIPT}" ABSOLUTE)
  add_test(NAME ${name} COMMAND "${MILLRACE_PYTHON}" -m pytest "${script}" -p no:cacheprovider
    "--junitxml=${MILLRACE_TEST_RESULTS}/${name}.xml")
  # Many images forbid bytecode caches. Each `import torch` would then compile it anew, for seconds.
  set(environment "MILLRACE_BIN=${PROJECT_BINARY_DIR}/bin"
    "PYTHONDONTWRITEBYTECODE=" "PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache")
  set_tests_properties(${name} PROPERTIES
    TIMEOUT ${MILLRACE_TEST_TIMEOUT} LABELS python ENVIRONMENT "${environment}")
endfunction()
