file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ovd_policy STATIC ${sources})
target_link_libraries(ovd_policy PUBLIC ovd_registry PkgConfig::UV)
ovd_embed(ovd_policy policy_shipped_text ${PROJECT_SOURCE_DIR}/policies/default.yaml)
