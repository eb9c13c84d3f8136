target_sources(ovd_daemon PRIVATE check.c offline.c workshop.c)
