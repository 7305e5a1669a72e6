# Finds libtorch and makes imported targets for it. libtorch's own CMake package is not used: for a
# CUDA build it demands nvcc, which millrace does not need.
#
# The installed package includes this file too, so it relies on nothing else in the source tree.

# Sets `result` to the folder of the `torch` package that Python would import, or to "".
function(_millrace_torch_of_python result)
  set(${result} "" PARENT_SCOPE)
  find_program(MILLRACE_PYTHON NAMES python3 python DOC "Python with torch, and pytest for tests")
  if(MILLRACE_PYTHON)
    execute_process(
      COMMAND "${MILLRACE_PYTHON}" -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    set(${result} "${folder}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the first candidate that holds libtorch, or to "". A candidate may also be a
# wheel's share/cmake or share/cmake/Torch, as people pass for find_package(Torch).
function(_millrace_first_libtorch result)
  set(${result} "" PARENT_SCOPE)
  foreach(candidate IN LISTS ARGN)
    string(REGEX REPLACE "/share/cmake(/Torch)?/?$" "" root "${candidate}")
    get_filename_component(root "${root}" ABSOLUTE BASE_DIR "${CMAKE_SOURCE_DIR}")
    if(EXISTS "${root}/lib/libtorch_cpu.so" AND EXISTS "${root}/include/ATen/ATen.h")
      set(${result} "${root}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# millrace_locate_libtorch(<root> <version> [fallback folders...])
# Sets <root> to the folder with libtorch's include/ and lib/, or to "" if there is none.
function(millrace_locate_libtorch root_variable version_variable)
  set(named "${LIBTORCH_ROOT}")
  if(NOT named)
    set(named "$ENV{LIBTORCH_ROOT}")
  endif()
  if(named)
    _millrace_first_libtorch(root "${named}")
    if(NOT root)
      message(FATAL_ERROR "LIBTORCH_ROOT is ${named}, which lacks lib/libtorch_cpu.so or "
        "include/ATen/ATen.h. Name an unpacked libtorch or the folder of Python's torch package.")
    endif()
  else()
    string(REPLACE ":" ";" prefixes "$ENV{CMAKE_PREFIX_PATH}")
    _millrace_first_libtorch(root
      ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ${prefixes} ${ARGN})
    if(NOT root)
      _millrace_torch_of_python(package)
      _millrace_first_libtorch(root ${package} $ENV{CONDA_PREFIX})
    endif()
  endif()
  set(${root_variable} "${root}" PARENT_SCOPE)
  if(NOT root)
    return()
  endif()

  file(GLOB headers "${root}/include/torch/headeronly/version.h"
    "${root}/include/torch/csrc/api/include/torch/version.h")
  set(numbers "")
  foreach(header IN LISTS headers)
    file(STRINGS "${header}" lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+")
    list(APPEND numbers ${lines})
  endforeach()
  list(TRANSFORM numbers REPLACE "^.* " "")
  list(JOIN numbers "." version)
  set(${version_variable} "${version}" PARENT_SCOPE)
endfunction()

# Defines millrace::torch.
function(millrace_import_libtorch root)
  find_package(Threads REQUIRED)
  add_library(millrace::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(millrace::torch INTERFACE
    "${root}/include" "${root}/include/torch/csrc/api/include")
  # A conda prefix brings the newer C++ runtime that its libtorch was built against.
  set(cxx_runtime -lstdc++)
  if(EXISTS "${root}/lib/libstdc++.so.6")
    set(cxx_runtime "\"${root}/lib/libstdc++.so.6\"")
  endif()
  # The C++ runtime comes first: the wheel exports a std::filesystem::remove_all that crashes.
  # No symbol of libtorch.so is ever named, but loading it registers every back end's kernels.
  target_link_libraries(millrace::torch INTERFACE
    "-Wl,--push-state,--no-as-needed,${cxx_runtime},\"${root}/lib/libtorch.so\",--pop-state"
    "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so" Threads::Threads)
endfunction()

# Sets `result` to the copy of an NVIDIA library that this libtorch loads, or to "". A wheel keeps
# it in a sibling package and an archive in lib/; only other builds use the toolkit's. Linking the
# toolkit's copy instead would silently replace libtorch's at run time.
function(millrace_find_nvidia_library result root name)
  set(${result} "" PARENT_SCOPE)
  get_filename_component(packages "${root}" DIRECTORY)
  foreach(folder IN ITEMS "${root}/lib" "${packages}/nvidia/*/lib" ${CUDAToolkit_ROOT}/lib64
      $ENV{CUDA_HOME}/lib64 /usr/local/cuda/lib64 /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} /usr/lib64)
    file(GLOB files "${folder}/lib${name}.so.*" "${folder}/lib${name}-*.so.*")
    if(files)
      list(GET files 0 file)
      set(${result} "${file}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Defines millrace::torch_cuda without headers, which only millrace's own sources need.
function(millrace_import_libtorch_cuda root cudart nccl)
  add_library(millrace::torch_cuda INTERFACE IMPORTED GLOBAL)
  target_link_libraries(millrace::torch_cuda INTERFACE millrace::torch
    "${root}/lib/libtorch_cuda.so" "${root}/lib/libc10_cuda.so" "${cudart}" "${nccl}")
  # NVRTC, which cuDNN's attention and some of libtorch's operators compile with, opens this by its
  # name alone. Python loads it beforehand, and so must we.
  millrace_find_nvidia_library(builtins "${root}" nvrtc-builtins)
  if(builtins)
    target_link_libraries(millrace::torch_cuda INTERFACE
      -Wl,--push-state,--no-as-needed "${builtins}" -Wl,--pop-state)
  endif()
endfunction()
