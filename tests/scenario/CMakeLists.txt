# The suites read these two files, so that they run where there is no protoc or CMake.
set(descriptors ${PROJECT_BINARY_DIR}/tests/ovd.desc)
add_custom_command(
  OUTPUT ${descriptors}
  COMMAND ${PROTOC} --descriptor_set_out=${descriptors} -I${PROJECT_SOURCE_DIR}/proto ovd.proto
  DEPENDS ${PROJECT_SOURCE_DIR}/proto/ovd.proto
  VERBATIM)
add_custom_target(scenario_files ALL DEPENDS ${descriptors})
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/tests/backends.txt
     CONTENT "host$<$<BOOL:${OVD_HAVE_CUDA}>: cuda>\n")

# Preloaded by harness/clock.py. It is not instrumented, as children that it is passed on to are not.
add_library(stepped_clock MODULE stepped_clock.c)
set_target_properties(stepped_clock PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_compile_options(stepped_clock PRIVATE -fno-sanitize=all)
target_link_options(stepped_clock PRIVATE -fno-sanitize=all)

# Likewise, by test_fault_reports.py.
add_library(slow_mkdir MODULE slow_mkdir.c)
set_target_properties(slow_mkdir PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests
                                            C_VISIBILITY_PRESET default)
target_compile_options(slow_mkdir PRIVATE -fno-sanitize=all)
target_link_options(slow_mkdir PRIVATE -fno-sanitize=all)
