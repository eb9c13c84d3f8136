add_library(ovd_registry STATIC binary.c code_hash.c cubin.c document.c fields.c folder.c manifest.c
                                override.c registry.c versions.c)
target_link_libraries(ovd_registry PUBLIC ovd_digest ovd_failure ovd_kernels PkgConfig::YAML)
