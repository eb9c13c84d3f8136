add_executable(ovd-run main.c autostart.c spawn_daemon.c)
target_link_libraries(ovd-run PRIVATE ovd_client)
target_link_options(ovd-run PRIVATE LINKER:--as-needed)
install(TARGETS ovd-run)
