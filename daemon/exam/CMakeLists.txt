target_sources(ovd_daemon PRIVATE alias.c arena.c exam.c host_instruments.c results.c rig.c
                                  slicing.c speed.c strays.c)
if(OVD_HAVE_CUDA)
  target_sources(ovd_daemon PRIVATE cuda_instruments.c)
endif()
