# Puts each op's overrides and starters in share/ovd.

# Makes a flat copy of an override, as ovd does: with the files of the folders that it includes, and
# with no `include` in its manifest. That key must have the form `include: [a, b]`, on one line.
function(ovd_copy_override source destination)
  set(include_line "\ninclude: \\[([^\n]*)\\]")
  file(READ ${source}/override.yaml manifest)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source}/override.yaml)
  set(included)
  if(manifest MATCHES "${include_line}")
    string(REPLACE ", " ";" included "${CMAKE_MATCH_1}")
  endif()
  string(REGEX REPLACE "${include_line}" "" manifest "${manifest}")
  if(manifest MATCHES "(^|\n)include:")
    message(FATAL_ERROR "${source}/override.yaml: write `include: [a, b]`, below `version`")
  endif()
  file(CONFIGURE OUTPUT ${destination}/override.yaml CONTENT "@manifest@" @ONLY)

  set(copied override.yaml)
  foreach(folder IN ITEMS . ${included})
    file(REAL_PATH ${folder} folder BASE_DIRECTORY ${source})
    file(GLOB names CONFIGURE_DEPENDS LIST_DIRECTORIES false RELATIVE ${folder} ${folder}/*)
    list(REMOVE_ITEM names ${copied})
    foreach(name IN LISTS names)
      configure_file(${folder}/${name} ${destination}/${name} COPYONLY)
    endforeach()
    list(APPEND copied ${names})
  endforeach()

  # A file from an earlier build would count as part of the override.
  file(GLOB stale RELATIVE ${destination} ${destination}/*)
  list(REMOVE_ITEM stale ${copied})
  foreach(name IN LISTS stale)
    file(REMOVE ${destination}/${name})
  endforeach()
endfunction()

# Copies each override in `parent` to share/ovd/SUBFOLDER, in the build tree and when installing.
function(ovd_ship_overrides parent subfolder)
  file(GLOB manifests CONFIGURE_DEPENDS RELATIVE ${parent} ${parent}/*/override.yaml)
  foreach(manifest IN LISTS manifests)
    cmake_path(GET manifest PARENT_PATH name)
    set(copy ${PROJECT_BINARY_DIR}/share/ovd/${subfolder}/${name})
    ovd_copy_override(${parent}/${name} ${copy})
    install(DIRECTORY ${copy} DESTINATION share/ovd/${subfolder})
  endforeach()
endfunction()

foreach(folder IN LISTS OVD_OP_FOLDERS)
  cmake_path(GET folder FILENAME op)
  ovd_ship_overrides(${folder}/overrides overrides)
  # What `ovctl override new` copies.
  ovd_ship_overrides(${folder}/starter starters/${op})
endforeach()
