# Finds the third-party libraries: the system's where they are new enough, else pinned downloads.

include("${CMAKE_CURRENT_LIST_DIR}/Libtorch.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Require.cmake")

if(SKBUILD)
  # A wheel must fit the torch of the Python that builds it, whatever else is installed.
  set(MILLRACE_PYTHON "${Python_EXECUTABLE}")
  _millrace_torch_of_python(LIBTORCH_ROOT)
endif()
millrace_locate_libtorch(MILLRACE_TORCH_ROOT MILLRACE_TORCH_VERSION)
if(NOT MILLRACE_TORCH_ROOT)
  message(FATAL_ERROR "libtorch was not found. Pass -DLIBTORCH_ROOT=<folder with its include/ and "
    "lib/>, or run `pip install torch`, or let ./dev build install it.")
endif()
if(MILLRACE_TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "millrace needs libtorch 2.10 or later, but ${MILLRACE_TORCH_ROOT} holds "
    "${MILLRACE_TORCH_VERSION}. Pass -DLIBTORCH_ROOT=<a newer one>.")
endif()
message(STATUS "millrace: libtorch ${MILLRACE_TORCH_VERSION} in ${MILLRACE_TORCH_ROOT}")
find_package(Threads REQUIRED)
millrace_import_libtorch("${MILLRACE_TORCH_ROOT}")
set(MILLRACE_TORCH_RPATH "${MILLRACE_TORCH_ROOT}/lib")

include("${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake")

# fmt's headers alone; runtime/util/fmt.cpp compiles the rest.
add_library(millrace::fmt_headers INTERFACE IMPORTED)
if(EXISTS "${MILLRACE_TORCH_ROOT}/include/fmt/format.h")
  # libtorch's copy would shadow any other in the files that use libtorch, so all files use it.
  # The link exposes fmt alone to the targets that must not see libtorch.
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/fmt")
  file(CREATE_LINK "${MILLRACE_TORCH_ROOT}/include/fmt" "${PROJECT_BINARY_DIR}/fmt/fmt" SYMBOLIC)
  set(fmt_folders "${PROJECT_BINARY_DIR}/fmt")
else()
  if(NOT TARGET fmt::fmt-header-only)
    millrace_require(fmt 10 libfmt-dev)
  endif()
  set(fmt_folders "$<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>")
endif()
target_include_directories(millrace::fmt_headers INTERFACE "${fmt_folders}")

if(NOT TARGET nlohmann_json::nlohmann_json)
  millrace_require(nlohmann_json 3.11 nlohmann-json3-dev)
endif()
if(MILLRACE_BUILD_EXPERIMENTS OR MILLRACE_BUILD_BENCHMARKS)
  millrace_require(CLI11 2.4 libcli11-dev)
  millrace_require_library(ZLIB::ZLIB zlib1g-dev HEADER zlib.h LIBRARY z)
  millrace_require_library(LibArchive::LibArchive libarchive-dev
    HEADER archive.h LIBRARY archive DEPENDS ZLIB::ZLIB)
  millrace_require_library(PNG::PNG libpng-dev HEADER png.h LIBRARY png16 DEPENDS ZLIB::ZLIB)
  millrace_require_library(JPEG::JPEG libjpeg-dev HEADER jpeglib.h LIBRARY jpeg)
  millrace_require_library(libmd::libmd libmd-dev HEADER sha2.h LIBRARY md)
  millrace_require_library(yaml-cpp::yaml-cpp libyaml-cpp-dev
    HEADER yaml-cpp/yaml.h LIBRARY yaml-cpp)
  # libcurl brings dozens of libraries with it, so only a download loads it.
  millrace_require_library(curl::headers libcurl4-openssl-dev HEADER curl/curl.h)
  # Likewise Leptonica, which reads the images other than PNG and JPEG. A fetched copy goes where
  # the programs look first, in the build folder and in an installation.
  millrace_require_library(leptonica::headers libleptonica-dev HEADER leptonica/allheaders.h)
  get_target_property(leptonica_headers leptonica::headers INTERFACE_INCLUDE_DIRECTORIES)
  cmake_path(IS_PREFIX MILLRACE_FETCH_DIR "${leptonica_headers}" NORMALIZE leptonica_is_fetched)
  if(leptonica_is_fetched)
    file(GLOB MILLRACE_IMAGE_LIBRARIES "${leptonica_headers}/../lib/*.so.*")
    file(COPY ${MILLRACE_IMAGE_LIBRARIES} DESTINATION "${PROJECT_BINARY_DIR}/lib/millrace")
  endif()
endif()
if(MILLRACE_BUILD_BENCHMARKS)
  millrace_require(benchmark 1.7 libbenchmark-dev)
endif()
if(MILLRACE_BUILD_TESTS)
  millrace_require(GTest 1.12 "libgtest-dev libgmock-dev")
endif()
