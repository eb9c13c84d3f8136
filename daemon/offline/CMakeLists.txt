target_sources(ovd_daemon PRIVATE check.c copy.c offline.c report.c tryout.c workshop.c)
