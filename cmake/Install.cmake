# The installed package and its CPack archive. Nothing in them names the prefix, so it can move.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_property(targets GLOBAL PROPERTY MILLRACE_TARGETS)
foreach(target IN LISTS targets)
  get_target_property(layer ${target} MILLRACE_LAYER)
  get_target_property(type ${target} TYPE)
  if(layer MATCHES "^(runtime|partition)$" AND type STREQUAL "STATIC_LIBRARY")
    string(REPLACE "millrace_" "internal_" export_name ${target})
    set_target_properties(${target} PROPERTIES EXPORT_NAME ${export_name})
    install(TARGETS ${target} EXPORT millrace)
  elseif(layer STREQUAL "experiments" AND type STREQUAL "EXECUTABLE")
    install(TARGETS ${target})
  endif()
endforeach()
install(TARGETS millrace EXPORT millrace INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/millrace TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
if(MILLRACE_BUILD_EXPERIMENTS)
  install(DIRECTORY experiments/recipes DESTINATION "${CMAKE_INSTALL_DATADIR}/millrace")
  install(FILES ${MILLRACE_IMAGE_LIBRARIES} DESTINATION lib/millrace)
endif()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/millrace")
install(EXPORT millrace NAMESPACE millrace:: FILE millraceTargets.cmake
  DESTINATION "${package_folder}")
configure_file(cmake/millraceConfig.cmake.in package/millraceConfig.cmake @ONLY)
write_basic_package_version_file(package/millraceConfigVersion.cmake
  COMPATIBILITY SameMinorVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/package/millraceConfig.cmake"
  "${PROJECT_BINARY_DIR}/package/millraceConfigVersion.cmake"
  cmake/Libtorch.cmake
  DESTINATION "${package_folder}")

if(PROJECT_IS_TOP_LEVEL)
  set(flavour cpu)
  if(MILLRACE_WITH_CUDA)
    set(flavour cuda)
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
    "millrace-${PROJECT_VERSION}-torch${MILLRACE_TORCH_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
