if(NOT Python_EXECUTABLE AND MILLRACE_PYTHON)
  set(Python_EXECUTABLE "${MILLRACE_PYTHON}")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# <build>/python is a folder for PYTHONPATH, with links to the sources.
set(package "${PROJECT_BINARY_DIR}/python/millrace")
file(MAKE_DIRECTORY "${package}")
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/millrace" millrace/*.py)
foreach(source IN LISTS sources)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/millrace/${source}" "${package}/${source}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)
file(CONFIGURE OUTPUT "${package}/_build.py"
  CONTENT "VERSION = \"@PROJECT_VERSION@\"\nTORCH_VERSION = \"@MILLRACE_TORCH_VERSION@\"\n" @ONLY)

Python_add_library(millrace_python MODULE WITH_SOABI)
_millrace_configure_target(millrace_python
  SOURCES src/errors.cpp src/layers.cpp src/module.cpp src/pipeline.cpp
  DEPENDS millrace::millrace "${MILLRACE_TORCH_ROOT}/lib/libtorch_python.so")
millrace_unity(millrace_python)
# It only passes calls on, and this compiles much faster.
target_compile_options(millrace_python PRIVATE -Og)
target_link_options(millrace_python PRIVATE LINKER:--exclude-libs=ALL)
set_target_properties(millrace_python PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "${package}" CXX_VISIBILITY_PRESET hidden)

if(SKBUILD)
  # In an environment, torch and its CUDA libraries lie beside the package.
  set(libraries torch/lib nvidia/nccl/lib nvidia/cu13/lib nvidia/cuda_runtime/lib
    nvidia/cuda_nvrtc/lib)
  list(TRANSFORM libraries PREPEND "$ORIGIN/../" OUTPUT_VARIABLE from_package)
  list(TRANSFORM libraries PREPEND "$ORIGIN/../../" OUTPUT_VARIABLE from_bin)
  set_target_properties(millrace_python PROPERTIES INSTALL_RPATH "${from_package}")
  install(TARGETS millrace_python DESTINATION millrace)
  install(FILES "${package}/_build.py" DESTINATION millrace)
  foreach(program IN ITEMS train compare eval balance speedup)
    set_target_properties(millrace-${program} PROPERTIES INSTALL_RPATH "${from_bin}")
    install(TARGETS millrace-${program} DESTINATION millrace/bin)
  endforeach()
  install(FILES ${MILLRACE_IMAGE_LIBRARIES} DESTINATION millrace/lib/millrace)
  install(DIRECTORY "${PROJECT_SOURCE_DIR}/experiments/recipes" DESTINATION millrace/share/millrace)
endif()
