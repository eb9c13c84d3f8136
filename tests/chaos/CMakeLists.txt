add_executable(chaos_crowd caller.c clients.c sample.c)
target_link_libraries(chaos_crowd PRIVATE lease_fixture)
