target_sources(ovd_daemon PRIVATE cc.c compiler_role.c headers.c pool.c ptxas_report.c)
if(OVD_HAVE_CUDA)
  target_sources(ovd_daemon PRIVATE nvrtc.c)
endif()
