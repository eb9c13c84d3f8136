# Makes a static library of the C files in the given folders, and in the folders below them.
function(ovd_daemon_library target)
  list(TRANSFORM ARGN APPEND /*.c OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  if(NOT OVD_HAVE_CUDA)
    list(FILTER sources EXCLUDE REGEX "/(cuda[a-z_]*|jitlink|nvrtc|prebuilt)\\.c$")
  endif()
  add_library(${target} STATIC ${sources})
endfunction()

ovd_daemon_library(ovd_registry registry yaml common)
target_link_libraries(ovd_registry PUBLIC ovd_kernels PkgConfig::SODIUM PkgConfig::YAML)

ovd_daemon_library(ovd_policy policy)
ovd_embed(ovd_policy policy_shipped_text ${PROJECT_SOURCE_DIR}/policies/default.yaml)
target_link_libraries(ovd_policy PUBLIC ovd_registry ovd_proto PkgConfig::UV)

# All that runs in the supervisor's process, except main(). It links no launcher and no compiler.
ovd_daemon_library(ovd_supervisor requests monitor server dispatch denials store children)
file(GLOB start_up CONFIGURE_DEPENDS *.c)
list(FILTER start_up EXCLUDE REGEX "/main\\.c$")
target_sources(ovd_supervisor PRIVATE ${start_up})
ovd_embed(ovd_supervisor header_ovd_override ${PROJECT_SOURCE_DIR}/kernels/include/ovd_override.h)
ovd_embed(ovd_supervisor header_ovd_half ${PROJECT_SOURCE_DIR}/kernels/include/ovd_half.h)
target_link_libraries(ovd_supervisor PUBLIC ovd_policy Threads::Threads)

ovd_daemon_library(ovd_offline offline)
target_link_libraries(ovd_offline PUBLIC ovd_supervisor)

# All that runs only in children.
ovd_daemon_library(ovd_roles roles)
target_link_libraries(ovd_roles PUBLIC ovd_offline ovd_launch PkgConfig::LMDB PkgConfig::SECCOMP)

add_executable(ovd main.c)
target_link_libraries(ovd PRIVATE ovd_roles)
install(TARGETS ovd)

if(BUILD_TESTING)
  # Fails to link if any file of the supervisor calls into a role, a launcher or LMDB.
  add_executable(supervisor_alone ${PROJECT_SOURCE_DIR}/tests/scenario/supervisor_alone.c
                                  $<TARGET_OBJECTS:ovd_supervisor> $<TARGET_OBJECTS:ovd_policy>
                                  $<TARGET_OBJECTS:ovd_registry> $<TARGET_OBJECTS:ovd_kernels>)
  target_link_libraries(supervisor_alone PRIVATE ovd_supervisor)
  set_target_properties(supervisor_alone PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                    ${PROJECT_BINARY_DIR}/tests)
endif()

if(OVD_HAVE_CUDA)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS roles/*.cu)
  foreach(source IN LISTS kernels)
    cmake_path(GET source STEM name)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    ovd_add_fatbin(${image} ${source})
    ovd_embed(ovd_roles ${name}_image ${image})
  endforeach()
  foreach(name standard_library parameter_kinds)
    ovd_embed(ovd_roles header_${name} ${CMAKE_CURRENT_SOURCE_DIR}/roles/compiler/${name}.cuh)
  endforeach()
  # For NVRTC, where the toolkit is not on the loader's own path.
  set_target_properties(ovd PROPERTIES INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
