add_library(ovd_policy STATIC live.c matcher.c policy.c settings.c shadow.c values.c watch.c)
target_sources(ovd_policy PRIVATE coverage.c kdtree.c range_list.c)
target_link_libraries(ovd_policy PUBLIC ovd_registry PkgConfig::UV)
ovd_embed(ovd_policy policy_shipped_text ${PROJECT_SOURCE_DIR}/policies/default.yaml)
