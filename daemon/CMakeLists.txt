add_library(ovd_digest STATIC digest.c)
target_link_libraries(ovd_digest PUBLIC PkgConfig::SODIUM)
add_library(ovd_failure STATIC failure.c)
target_link_libraries(ovd_failure PUBLIC ovd_base)

add_subdirectory(policy)
add_subdirectory(registry)

# All of the daemon but main(), so that tests and the benchmark can link it.
file(GLOB sources CONFIGURE_DEPENDS child/*.c dispatch/*.c machine/*.c planner/*.c store/*.c
     supervisor/*.c trial/*.c)
add_library(
  ovd_daemon STATIC
  installed.c roles.c wire.c ${sources}
  executor/backup.c executor/executor.c executor/executor_role.c executor/holdings.c executor/host.c
  executor/loan.c executor/restore.c executor/vault.c)
add_subdirectory(compiler)
add_subdirectory(exam)
add_subdirectory(offline)
ovd_embed(ovd_daemon header_ovd_override ${PROJECT_SOURCE_DIR}/kernels/include/ovd_override.h)
ovd_embed(ovd_daemon header_ovd_half ${PROJECT_SOURCE_DIR}/kernels/include/ovd_half.h)
target_link_libraries(ovd_daemon PUBLIC ovd_policy ovd_registry ovd_kernels ovd_proto PkgConfig::UV
                                        PkgConfig::LMDB ovd_digest Threads::Threads ${CMAKE_DL_LIBS})

add_executable(ovd main.c)
target_link_libraries(ovd PRIVATE ovd_daemon)
install(TARGETS ovd)

if(OVD_HAVE_CUDA)
  target_sources(ovd_daemon PRIVATE executor/cuda.c executor/cuda_blame.c executor/cuda_staging.c)
  foreach(path executor/cuda_copy exam/probes exam/neighbour)
    string(REPLACE / _ name ${path})
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    ovd_add_fatbin(${image} ${CMAKE_CURRENT_SOURCE_DIR}/${path}.cu)
    ovd_embed(ovd_daemon ${name}_image ${image})
  endforeach()
  # For NVRTC, where the toolkit is not on the loader's own path.
  set_target_properties(ovd PROPERTIES INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
