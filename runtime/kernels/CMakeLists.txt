millrace_add_library(millrace_kernels
  SOURCES
    arguments.cpp
    batch_norm.cpp
    convolution.cpp
    elementwise.cpp
    huge_pages.cpp
    matrix_product.cpp
    max_pool.cpp
    microkernels.cpp
    operators.cpp
    own_kernels.cpp
    parallel.cpp
    stencil.cpp
    weight_gradient.cpp
    winograd.cpp
  DEPENDS millrace::torch)
# Even in a debug build, they must not be slower than the kernels that they replace.
target_compile_options(millrace_kernels PRIVATE -O2)
millrace_unity(millrace_kernels)

# millrace_add_microkernels(<target> <namespace> <lanes> [<compiler flags>])
#
# Compiles simd/ for one vector width, into that namespace and as part of the target.
function(millrace_add_microkernels target namespace lanes)
  set(objects millrace_simd_${namespace})
  add_library(${objects} OBJECT "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simd/table.cpp")
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${objects} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_definitions(${objects} PRIVATE MILLRACE_TARGET=${namespace} MILLRACE_LANES=${lanes})
  target_compile_options(${objects} PRIVATE ${MILLRACE_WARNINGS} -O2 -ffp-contract=off ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  millrace_add_microkernels(millrace_kernels avx2 8 -mavx2 -mfma)
  millrace_add_microkernels(millrace_kernels avx512 16 -mavx512f -mavx512dq -mavx512vl -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  millrace_add_microkernels(millrace_kernels neon 4)
endif()
