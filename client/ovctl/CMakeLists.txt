# Everything but main, so that the unit tests can link it.
add_library(ovctl_parts STATIC
  cli.c commands.c help.c keys.c print.c view.c remote.c offline.c
  status.c run.c explain.c deny.c repro.c fault.c clients.c policy.c override.c check.c
  health.c top.c events.c shapes.c warm.c export.c import.c
  callfile.c denials.c handover.c holdings.c inventory.c job.c output.c screen.c script.c settings.c
  expand.c table.c traffic.c unview.c wrap.c safetensors_read.c safetensors_write.c)
target_link_libraries(ovctl_parts PUBLIC ovd_client ovd_kernels ovd_proto PkgConfig::JANSSON)

add_executable(ovctl main.c)
target_link_libraries(ovctl PRIVATE ovctl_parts)
install(TARGETS ovctl)
