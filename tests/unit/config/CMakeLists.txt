add_library(config_fixture STATIC fixture.c)
target_link_libraries(config_fixture PUBLIC ovd_policy PkgConfig::CMOCKA)
target_include_directories(config_fixture PRIVATE ${PROJECT_SOURCE_DIR}/tests/unit)

foreach(name binary document registry policy policy_ops live_policy shadow)
  ovd_unit_test(${name} config_fixture)
endforeach()

ovd_unit_test(policy_properties config_fixture)

foreach(example allowlist development rollout serving)
  ovd_embed(test_policy ${example}_policy ${PROJECT_SOURCE_DIR}/policies/${example}.yaml)
endforeach()
target_link_options(test_live_policy PRIVATE LINKER:--wrap=inotify_init1,--wrap=file_read)
