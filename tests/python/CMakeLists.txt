# A run for each file, so that CTest can spread them over the cores.
file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  get_filename_component(topic "${script}" NAME_WE)
  string(REPLACE "test_" "python_" name ${topic})
  millrace_add_python_test(${name} SCRIPT "${script}")
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endforeach()

list(JOIN CMAKE_CXX_COMPILER_LAUNCHER " " launcher)
set_property(TEST python_wheel APPEND PROPERTY ENVIRONMENT
  "MILLRACE_COMPILER_LAUNCHER=${launcher}" "MILLRACE_CXX=${CMAKE_CXX_COMPILER}"
  "MILLRACE_FETCH_DIR=${MILLRACE_FETCH_DIR}"
  "MILLRACE_WARNINGS_AS_ERRORS=${MILLRACE_WARNINGS_AS_ERRORS}")
set_tests_properties(python_wheel python_libraries PROPERTIES COST 100)
