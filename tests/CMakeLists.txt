set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Builds test_NAME.c in the calling folder as a cmocka program, linked with the other arguments.
function(ovd_unit_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE PkgConfig::CMOCKA ${ARGN})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/unit)
  add_test(NAME unit.${name} COMMAND test_${name})
endfunction()

add_subdirectory(unit/config)
add_subdirectory(unit/core)
add_subdirectory(unit/ovctl)
add_subdirectory(client)
add_subdirectory(scenario)
add_subdirectory(chaos)
add_subdirectory(bench)
add_subdirectory(third_op)
include(Pytest.cmake)
