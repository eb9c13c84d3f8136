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
