target_sources(ovd_daemon PRIVATE check.c copy.c offline.c workshop.c)
