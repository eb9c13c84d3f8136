# Everything but main, so that the unit tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
add_library(ovctl_parts STATIC ${sources})
target_link_libraries(ovctl_parts PUBLIC ovd_client ovd_kernels ovd_proto PkgConfig::JANSSON)

add_executable(ovctl main.c)
target_link_libraries(ovctl PRIVATE ovctl_parts)
install(TARGETS ovctl)
