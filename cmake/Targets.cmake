# The functions with which each folder declares its libraries and programs.

# These are compiled into our objects, so the installed package must not ask for them.
set(MILLRACE_HEADER_ONLY millrace::fmt_headers nlohmann_json::nlohmann_json CLI11::CLI11)

function(_millrace_configure_target name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WITH_VERSION" "" "SOURCES;DEPENDS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES)
    message(FATAL_ERROR "${name}: expected SOURCES <files> [DEPENDS <targets>] [WITH_VERSION]")
  endif()
  target_sources(${name} PRIVATE ${arg_SOURCES})
  target_compile_options(${name} PRIVATE ${MILLRACE_WARNINGS})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  foreach(dependency IN LISTS arg_DEPENDS)
    if(dependency IN_LIST MILLRACE_HEADER_ONLY)
      set(dependency "$<BUILD_INTERFACE:${dependency}>")
    endif()
    target_link_libraries(${name} PUBLIC ${dependency})
  endforeach()
  if(arg_WITH_VERSION)
    target_compile_definitions(${name} PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")
  endif()
  millrace_assign_layer(${name})
endfunction()

# millrace_add_library(<name> SOURCES <files> [DEPENDS <targets>] [WITH_VERSION])
#
# An internal static library. DEPENDS are public. WITH_VERSION defines MILLRACE_VERSION, a string
# literal, in its sources. The linker drops an object that nothing refers to, so a static
# registration belongs in the same file as a function that its users call.
function(millrace_add_library name)
  add_library(${name} STATIC)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  _millrace_configure_target(${name} ${ARGN})
endfunction()

# millrace_add_binary(<name> SOURCES <files> [DEPENDS <targets>] [WITH_VERSION])
#
# A program in <build>/bin.
function(millrace_add_binary name)
  add_executable(${name})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    INSTALL_RPATH "${MILLRACE_TORCH_RPATH}")
  # RPATH, unlike RUNPATH, beats an LD_LIBRARY_PATH that leads to another NCCL or CUDA runtime.
  target_link_options(${name} PRIVATE LINKER:--disable-new-dtags)
  _millrace_configure_target(${name} ${ARGN})
endfunction()

# millrace_unity(<target>)
#
# Compiles the target's sources as one translation unit, so that libtorch's headers are parsed and
# their templates compiled once. Names in anonymous namespaces must then differ within the target.
# clang-tidy checks them together too.
function(millrace_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MILLRACE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()
