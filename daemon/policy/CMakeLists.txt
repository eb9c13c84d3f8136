add_library(ovd_policy STATIC bans.c live.c matcher.c names.c pattern.c policy.c settings.c
                              shadow.c timestamp.c values.c watch.c)
target_link_libraries(ovd_policy PUBLIC ovd_registry PkgConfig::UV)
ovd_embed(ovd_policy policy_shipped_text ${PROJECT_SOURCE_DIR}/policies/default.yaml)
