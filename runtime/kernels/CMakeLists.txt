millrace_add_library(millrace_kernels SOURCES huge_pages.cpp own_kernels.cpp DEPENDS millrace::torch)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(millrace_kernels PRIVATE
    batch_norm.cpp
    convolution.cpp
    direct_stencil.cpp
    direct_weight_gradient.cpp
    max_pool.cpp
    moments.cpp
    panels.cpp
    parallel.cpp
    product.cpp
    relu.cpp
    wide_product.cpp
    winograd.cpp
    winograd_patches.cpp)
  target_compile_definitions(millrace_kernels PRIVATE MILLRACE_WITH_AVX2)
endif()
# Even in a debug build, they must not be slower than the kernels that they replace.
target_compile_options(millrace_kernels PRIVATE -O2)
millrace_unity(millrace_kernels)
