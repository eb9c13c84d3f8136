add_library(ovd_digest STATIC digest.c)
target_link_libraries(ovd_digest PUBLIC PkgConfig::SODIUM)
add_library(ovd_failure STATIC failure.c)
target_link_libraries(ovd_failure PUBLIC ovd_base)

add_subdirectory(policy)
add_subdirectory(registry)

# All of the daemon but main(), so that tests and the benchmark can link it.
add_library(
  ovd_daemon STATIC
  installed.c roles.c wire.c
  child/channel.c child/child.c child/role.c
  dispatch/attempt.c dispatch/choose.c dispatch/decide.c dispatch/dispatcher.c dispatch/entry.c
  dispatch/eviction.c dispatch/objection.c dispatch/proving.c dispatch/route.c dispatch/variant.c
  executor/backup.c executor/executor.c executor/executor_role.c executor/holdings.c executor/host.c
  executor/loan.c executor/vault.c
  machine/machine.c machine/probe_role.c
  planner/planner.c planner/planner_role.c
  store/archive.c store/cache.c store/database.c store/denial_id.c store/denylist.c store/faults.c
  store/generation.c store/import.c store/journal.c store/store.c
  supervisor/activity.c supervisor/buffer.c supervisor/census.c supervisor/client.c
  supervisor/command.c supervisor/daemon.c supervisor/decode.c supervisor/deny.c supervisor/enrol.c
  supervisor/explain.c supervisor/fault.c supervisor/harvest.c supervisor/health.c supervisor/http.c
  supervisor/lease.c supervisor/lease_check.c supervisor/listener.c supervisor/lock.c
  supervisor/merge.c supervisor/metrics.c
  supervisor/monitor.c supervisor/options.c supervisor/patience.c supervisor/records.c
  supervisor/report.c supervisor/request.c supervisor/roster.c supervisor/run.c supervisor/status.c
  supervisor/suppose.c
  trial/trial.c)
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
