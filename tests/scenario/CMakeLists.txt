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

function(ovd_has_test_modules result python)
  execute_process(COMMAND ${python} -c "import google.protobuf, numpy, pytest, safetensors"
                  RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(python python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin NO_CACHE
             VALIDATOR ovd_has_test_modules)

foreach(suite scenario gpu)
  if(python)
    add_test(NAME ${suite} COMMAND ${python} -m pytest tests/${suite}
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  else()
    add_test(NAME ${suite} COMMAND ${CMAKE_COMMAND} -E echo
                                   "skipped: no python3 has the modules of requirements-dev.txt")
  endif()
  set_tests_properties(${suite} PROPERTIES
                       ENVIRONMENT OVD_BUILD=${PROJECT_BINARY_DIR} LABELS pytest RUN_SERIAL ON
                       SKIP_REGULAR_EXPRESSION "^skipped;= [0-9]+ skipped in" TIMEOUT 1200)
endforeach()
