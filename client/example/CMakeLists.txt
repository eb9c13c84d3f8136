# A project of its own, which builds against an installed ovd.
cmake_minimum_required(VERSION 3.25)
project(ovd_example LANGUAGES C)

find_package(ovd 0.1 REQUIRED)
add_executable(rms_norm rms_norm.c)
target_link_libraries(rms_norm PRIVATE ovd::ovd)
add_executable(leased leased.c)
target_link_libraries(leased PRIVATE ovd::ovd)
