# custom_model/ is a project of its own, which tests/package builds against the installed library.
foreach(example IN ITEMS custom_layer live_stream)
  millrace_add_binary(${example} SOURCES ${example}/main.cpp DEPENDS millrace::millrace)
  if(MILLRACE_BUILD_TESTS)
    add_test(NAME ${example} COMMAND ${example})
    set_tests_properties(${example} PROPERTIES TIMEOUT 120)
  endif()
endforeach()
