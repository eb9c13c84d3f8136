add_library(ovd_base STATIC alloc.c error.c file.c log.c text.c units.c)
