target_sources(ovd_daemon PRIVATE check.c copy.c offline.c report.c review.c tryout.c workshop.c)
