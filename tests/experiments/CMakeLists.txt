millrace_add_tests(experiments_tests
  SOURCES config_test.cpp data_test.cpp files_test.cpp program_test.cpp
  DEPENDS millrace_experiments)
target_compile_definitions(experiments_tests PRIVATE
  MILLRACE_RECIPES="${PROJECT_SOURCE_DIR}/experiments/recipes")
millrace_unity(experiments_tests)

# A run for each file, so that CTest can spread them over the cores.
file(GLOB scripts CONFIGURE_DEPENDS end_to_end/test_*.py)
foreach(script IN LISTS scripts)
  get_filename_component(topic "${script}" NAME_WE)
  string(REPLACE "test_" "experiments_end_to_end_" name ${topic})
  millrace_add_python_test(${name} SCRIPT "${script}")
endforeach()
# The longest goes first, so that it does not end alone.
set_tests_properties(experiments_end_to_end_processes PROPERTIES COST 100)
