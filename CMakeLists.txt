cmake_minimum_required(VERSION 3.24)
project(millrace
  VERSION 0.1.0
  DESCRIPTION "Pipeline-parallel training on libtorch"
  LANGUAGES CXX)

option(MILLRACE_BUILD_EXPERIMENTS "Build the command-line programs" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_BUILD_PYTHON "Build the Python package, for MILLRACE_PYTHON" OFF)
option(MILLRACE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_INSTALL "Add install and CPack rules" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_FETCH "Download the small libraries that the system lacks" ON)
option(MILLRACE_UNITY "Compile the files of a library together, which is faster from scratch" ON)
option(MILLRACE_WARNINGS_AS_ERRORS "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)
include(cmake/Targets.cmake)

add_subdirectory(runtime)
add_subdirectory(partition)

# The parts are static archives, so a program holds one copy of each object however many of them
# it names. LINK_ONLY keeps their internal headers and dependencies from the library's users.
add_library(millrace INTERFACE)
add_library(millrace::millrace ALIAS millrace)
target_compile_features(millrace INTERFACE cxx_std_20)
target_include_directories(millrace INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
foreach(part IN ITEMS millrace_partition millrace_solver millrace_graph millrace_script
    millrace_runtime millrace_schedule)
  target_link_libraries(millrace INTERFACE "$<LINK_ONLY:${part}>")
endforeach()
target_link_libraries(millrace INTERFACE millrace::torch)

if(MILLRACE_BUILD_EXPERIMENTS OR MILLRACE_BUILD_EXAMPLES OR MILLRACE_BUILD_BENCHMARKS
   OR MILLRACE_BUILD_TESTS)
  add_subdirectory(models)
endif()
if(MILLRACE_BUILD_EXPERIMENTS OR MILLRACE_BUILD_BENCHMARKS)
  add_subdirectory(experiments)
endif()
if(MILLRACE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(MILLRACE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(MILLRACE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(MILLRACE_BUILD_TESTS)
  enable_testing()
  include(cmake/Testing.cmake)
  add_subdirectory(tests)
endif()

millrace_check_layers()
if(MILLRACE_INSTALL)
  include(cmake/Install.cmake)
endif()
