# Dependencies point down only: a target may link those of its own folder and of earlier ones.
set(MILLRACE_LAYERS runtime partition models experiments python examples bench tests)

# Records the layer of `target`, which is the top folder in which it is defined.
function(millrace_assign_layer target)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  string(REGEX REPLACE "/.*" "" layer "${folder}")
  if(NOT layer IN_LIST MILLRACE_LAYERS)
    message(FATAL_ERROR "${target} is in '${layer}', which cmake/Layers.cmake does not list.")
  endif()
  set_target_properties(${target} PROPERTIES MILLRACE_LAYER ${layer})
  set_property(GLOBAL APPEND PROPERTY MILLRACE_TARGETS ${target})
endfunction()

# Call once every target exists, since a target may name another that is defined later.
function(millrace_check_layers)
  set_target_properties(millrace PROPERTIES MILLRACE_LAYER partition)
  get_property(targets GLOBAL PROPERTY MILLRACE_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(layer ${target} MILLRACE_LAYER)
    list(FIND MILLRACE_LAYERS ${layer} height)
    get_target_property(dependencies ${target} LINK_LIBRARIES)
    foreach(dependency IN LISTS dependencies)
      if(TARGET ${dependency})
        get_target_property(other_layer ${dependency} MILLRACE_LAYER)
        list(FIND MILLRACE_LAYERS ${other_layer} other_height)
        if(other_height GREATER height)
          message(FATAL_ERROR "${target}, in ${layer}/, may not depend on ${dependency}, in "
            "${other_layer}/. Dependencies point down only; see cmake/Layers.cmake.")
        endif()
      endif()
    endforeach()
  endforeach()
endfunction()
