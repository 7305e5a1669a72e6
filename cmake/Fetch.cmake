# Pinned conda-forge packages, for what the system lacks. A package is an archive of a prefix, so
# unpacking it needs neither conda nor root. The compiled ones run on the C++ runtime of GCC 12.
#
# As a script: cmake -DPACKAGE=<name> -DMILLRACE_FETCH_DIR=<folder> -P Fetch.cmake prints the prefix.
cmake_minimum_required(VERSION 3.24)

set(MILLRACE_FETCH_DIR "${CMAKE_CURRENT_BINARY_DIR}/fetched" CACHE PATH "Where packages are kept")
set(MILLRACE_FETCH_URL https://conda.anaconda.org/conda-forge/linux-64 CACHE STRING
  "conda-forge's linux-64 folder, or a mirror of it")

# Each entry is <archive>=<SHA-256>. Libraries go by their CMake namespaces.
set(MILLRACE_PINS_CLI11
  cli11-2.6.2-h54a6638_0.conda=1d635e8963e094d95d35148df4b46e495f93bb0750ad5069f4e0e6bbb47ac3bf)
set(MILLRACE_PINS_curl
  libcurl-8.23.0-ha042cf0_0.conda=d2db14d80efb4f2e76e76561c633f1767f7543987f2bcb54a067a9d264d432ab)
set(MILLRACE_PINS_fmt
  fmt-12.1.0-h76c4fd7_1.conda=25d14a197601fdd616f2e501431b52887e69b31e7defbc1679381d718357ceb7)
set(MILLRACE_PINS_nlohmann_json
  nlohmann_json-3.12.0-h54a6638_2.conda=8f8b554c74b032b3e63a8828fb0ecc7ae4f5c5a6bd0afcf75423d5ff79290cb0)

# The packages above are used for their headers alone. Those below hold x86-64 code.
cmake_host_system_information(RESULT host_processor QUERY OS_PLATFORM)
if(host_processor STREQUAL "x86_64")
  set(MILLRACE_PINS_benchmark
    benchmark-1.8.5-he02047a_0.conda=d6f23faeb1d251072654d3c9d59237eaea3239f5ec2ef43ac4a0b731ccef0e22)
  set(MILLRACE_PINS_ccache
    ccache-4.10.1-h065aff2_0.conda=8ca3531bde782746a388f2e6193c090fa6e4afcdf2054f595e33937148560d85
    libhiredis-1.0.2-h2cc385e_0.tar.bz2=ee39c69df4fb39cfe1139ac4f7405bb066eba773e11ba3ab7c33835be00c2e48
    zstd-1.5.7-hb78ec9c_7.conda=47d682b9f6d6ec9eb1a6e6c3e75ea6273e899e78fb7fc59f81d39745009fbc60)
  set(MILLRACE_PINS_GTest
    gtest-1.15.2-h434a139_0.conda=cf2ccc3bbaca3dba1c12087aeaf5cc8f7c665d8678d9a9815d87b360867fc952)
  # Later builds of libjpeg-turbo come without a static archive.
  set(MILLRACE_PINS_JPEG
    libjpeg-turbo-2.1.5.1-hd590300_1.conda=0ef7378818c6d5b407692d02556c32e2f6af31c7542bca5160d0b92a59427fb5)
  set(MILLRACE_PINS_leptonica
    leptonica-1.87.0-h12c84f9_1.conda=e822d7d1f8e610b2c9db244389ee0e87840a18c8b5f0f82b7393ee182a248dd4
    giflib-5.2.2-hd590300_0.conda=aac402a8298f0c0cc528664249170372ef6b37ac39fdc92b40601a6aed1e32ff
    lerc-4.0.0-h27087fc_0.tar.bz2=cb55f36dcd898203927133280ae1dc643368af041a48bcf7c026acb7c47b0c12
    libdeflate-1.25-hd45a770_1.conda=82e134c8a08b1eed9a2ed8ab578b89aa1730dcde3dea8dd87645ed0637878e54
    libjpeg-turbo-3.2.0-hb03c661_1.conda=bba8538e6538ed58a8479b332337b96986561f975d06cfa2039a016c2d246ee4
    liblzma-5.8.3-hb03c661_1.conda=9787df8c22a59c9a70d3e5a10db9ad663485e75e9ccc3f09bd092cb7b95e0dab
    libpng-1.6.59-h922cc85_0.conda=c7381be8ef713501f6cd2f5ad473e401f2edeaec3c46788296b8dbf0de165e15
    libtiff-4.7.1-h9d88235_1.conda=e5f8c38625aa6d567809733ae04bb71c161a42e44a9fa8227abe61fa5c60ebe0
    libwebp-base-1.6.0-hd42ef1d_1.conda=8415001414f488c85b72b9d8cc2071dfb3981a47bc3c8eb56ef91a57d12eae7f
    libzlib-1.3.2-h25fd6f3_3.conda=eb8a0db0aa570124f7d2a93d7c7f596e3390df5e047818d873baad32985fc736
    openjpeg-2.5.4-h55e1f5c_1.conda=9052219184beb2e883086c2db20a89185a82673d472ca4a1f067f3dff2c6ce8c
    zstd-1.5.7-hb78ec9c_7.conda=47d682b9f6d6ec9eb1a6e6c3e75ea6273e899e78fb7fc59f81d39745009fbc60)
  set(MILLRACE_PINS_LibArchive
    libarchive-3.8.9-gpl_h3152399_101.conda=bfae027a67d02325cd6b75edd60beb67cf24483af9df0ae9ef74d4438e41c806)
  set(MILLRACE_PINS_libmd
    libmd-1.1.0-h73b1eb8_0.conda=77556f6fd8be39f3fd28b5c335e7d30e7fdb2e170976d1f561df91a8caeb3608)
  set(MILLRACE_PINS_PNG
    libpng-1.6.59-h922cc85_0.conda=c7381be8ef713501f6cd2f5ad473e401f2edeaec3c46788296b8dbf0de165e15)
  set(MILLRACE_PINS_yaml-cpp
    yaml-cpp-static-0.8.0-h59595ed_0.conda=ab88eb78c759c2a0b7b5185a0427bb32aaecad69e3562b7a86e226b0f4885600)
  set(MILLRACE_PINS_ZLIB
    zlib-1.3.2-h25fd6f3_3.conda=16080a1c7724f7d25727cdc23c7658e0cec2db52448c1dc0c33467ee2c6e1c62)
endif()

function(_millrace_download_and_unpack pin scratch advice)
  string(REPLACE "=" ";" pin "${pin}")
  list(POP_FRONT pin name pinned_hash)
  set(archive "${scratch}/${name}")
  set(certificates "")
  if(DEFINED ENV{SSL_CERT_FILE})
    set(certificates TLS_CAINFO "$ENV{SSL_CERT_FILE}")
  endif()
  message(STATUS "millrace: fetching ${name}")
  file(DOWNLOAD "${MILLRACE_FETCH_URL}/${name}" "${archive}" ${certificates}
    INACTIVITY_TIMEOUT 180 STATUS status)
  list(POP_FRONT status failed reason)
  if(failed)
    message(FATAL_ERROR "Cannot download ${MILLRACE_FETCH_URL}/${name}: ${reason}. ${advice}")
  endif()
  file(SHA256 "${archive}" hash)
  if(NOT hash STREQUAL pinned_hash)
    message(FATAL_ERROR "${MILLRACE_FETCH_URL}/${name} does not have its pinned SHA-256. ${advice}")
  endif()

  if(name MATCHES "^(.*)\\.conda$")
    # This format wraps the files' archive in a zip file.
    file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${scratch}")
    set(archive "${scratch}/pkg-${CMAKE_MATCH_1}.tar.zst")
  endif()
  # The archives after a package's first are what it loads. Their headers would hide the system's.
  set(patterns "")
  if(EXISTS "${scratch}/prefix")
    set(patterns PATTERNS "lib/*")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${scratch}/prefix" ${patterns})
endfunction()

# Sets `result` to the package's prefix, which is fetched once. `advice` ends any error message.
function(millrace_fetch result package advice)
  if(NOT MILLRACE_PINS_${package})
    message(FATAL_ERROR "There is no pinned ${package} for ${host_processor}. ${advice}")
  endif()
  # Named after the first archive, so that changing a pin fetches the package again.
  string(REGEX REPLACE "\\.conda=.*" "" folder "${MILLRACE_PINS_${package}}")
  set(prefix "${MILLRACE_FETCH_DIR}/${folder}")
  set(${result} "${prefix}" PARENT_SCOPE)

  file(LOCK "${MILLRACE_FETCH_DIR}" DIRECTORY GUARD FUNCTION)
  if(NOT IS_DIRECTORY "${prefix}")
    set(scratch "${MILLRACE_FETCH_DIR}/unfinished")
    file(REMOVE_RECURSE "${scratch}")
    foreach(pin IN LISTS MILLRACE_PINS_${package})
      _millrace_download_and_unpack("${pin}" "${scratch}" "${advice}")
    endforeach()
    file(RENAME "${scratch}/prefix" "${prefix}")
    file(REMOVE_RECURSE "${scratch}")
  endif()
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  millrace_fetch(prefix ${PACKAGE} "Install ${PACKAGE} with the system's package manager.")
  message("${prefix}")
endif()
