target_sources(ovd_daemon PRIVATE exam.c host_instruments.c results.c rig.c speed.c strays.c)
if(OVD_HAVE_CUDA)
  target_sources(ovd_daemon PRIVATE cuda_instruments.c)
endif()
