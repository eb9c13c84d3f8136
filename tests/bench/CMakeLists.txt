add_library(ovd_bench STATIC measure.c)
target_link_libraries(ovd_bench PUBLIC ovd_base)

add_library(ovd_bench_subject STATIC subject.c)
target_link_libraries(ovd_bench_subject PUBLIC ovd_bench ovd_client)
add_dependencies(ovd_bench_subject ovd)

add_executable(bench_dispatch bench_dispatch.c bare.c)
target_link_libraries(bench_dispatch PRIVATE ovd_bench_subject ovd_launch)

add_executable(bench_lease bench_lease.c)
target_link_libraries(bench_lease PRIVATE ovd_bench_subject ovd_launch)

add_executable(bench_trial bench_trial.c)
target_link_libraries(bench_trial PRIVATE ovd_bench_subject)

add_executable(bench_kernels bench_kernels.c sample.c suite_grouped_gemm.c suite_prenorm_gemm.c
                             suite_rms_norm.c suite_rms_norm_backward.c time_host.c)
target_link_libraries(bench_kernels PRIVATE ovd_bench ovd_roles)
if(OVD_HAVE_CUDA)
  target_sources(bench_kernels PRIVATE time_cuda.c)
  set_target_properties(bench_kernels PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()

add_executable(bench_scale bench_scale.c decider.c large_state.c)
target_link_libraries(bench_scale PRIVATE ovd_bench_subject ovd_roles)
if(OVD_HAVE_CUDA)
  set_target_properties(bench_scale PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
