file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ovd_base STATIC ${sources})
