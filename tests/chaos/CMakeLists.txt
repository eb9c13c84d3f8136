add_executable(chaos_clients caller.c clients.c sample.c)
target_link_libraries(chaos_clients PRIVATE lease_fixture)
