# Makes python/ovd in the build tree a working package. Its links are relative and the rest is
# copied, so the tree can be moved.

set(package ${PROJECT_BINARY_DIR}/python/ovd)

function(ovd_python_file source name)
  add_custom_command(OUTPUT ${package}/${name}
                     COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${name}
                     DEPENDS ${source} VERBATIM)
  target_sources(python_package PRIVATE ${package}/${name})
endfunction()

add_custom_target(python_package ALL)
add_dependencies(python_package ovd ovctl ovd-run libovd)

file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ovd
     ovd/*.py ovd/*.pyi ovd/*.typed ovd/*.cpp ovd/*.h)
foreach(name IN LISTS names)
  ovd_python_file(${CMAKE_CURRENT_SOURCE_DIR}/ovd/${name} ${name})
endforeach()
ovd_python_file(${PROJECT_SOURCE_DIR}/client/lib/ovd.h include/ovd.h)
ovd_python_file(${PROJECT_SOURCE_DIR}/client/lib/ovd_guard.h include/ovd_guard.h)
file(GENERATE OUTPUT ${package}/version.txt CONTENT ${PROJECT_VERSION})

# A copy must not outlive its source, or it would still be imported or compiled.
file(GLOB_RECURSE stale RELATIVE ${package} ${package}/*.py ${package}/*.cpp)
list(REMOVE_ITEM stale ${names})
foreach(name IN LISTS stale)
  file(REMOVE ${package}/${name})
endforeach()

file(MAKE_DIRECTORY ${package})
foreach(folder bin lib share)
  file(CREATE_LINK ../../${folder} ${package}/${folder} SYMBOLIC)
endforeach()

if(SKBUILD)
  include(Wheel.cmake)
else()
  include(Install.cmake)
endif()
