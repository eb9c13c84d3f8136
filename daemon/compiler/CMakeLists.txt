target_sources(ovd_daemon PRIVATE cc.c compiler_role.c footprint.c headers.c pool.c ptxas_report.c)
if(OVD_HAVE_CUDA)
  target_sources(ovd_daemon PRIVATE jitlink.c nvrtc.c prebuilt.c)
endif()
