add_library(client_fixture STATIC fixture.c job.c)
target_link_libraries(client_fixture PUBLIC ovd::ovd ovd_proto PkgConfig::CMOCKA Threads::Threads m)

# The fixture finds these beside the test programs.
foreach(name always_spin fault gemm_fault spin workspace)
  foreach(backend cuda host)
    ovd_copy_override(${PROJECT_SOURCE_DIR}/tests/faulty/${name}.${backend}
                      ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/client_overrides/${name}.${backend})
  endforeach()
endforeach()

# These tests, and the programs that they run or install.
add_custom_target(client_tests)
add_dependencies(client_tests ovd ovctl ovd-run libovd python_package)

function(ovd_client_test name)
  add_executable(test_client_${name} test_${name}.c)
  add_dependencies(client_tests test_client_${name})
  target_link_libraries(test_client_${name} PRIVATE client_fixture ${ARGN})
  add_test(NAME client.${name} COMMAND test_client_${name})
  # Faulty overrides must die of their own signal. A report fails the test even if it comes from a
  # process whose status is lost, as the daemon's is. A forked child starts its own watcher.
  set_tests_properties(client.${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT TSAN_OPTIONS=handle_segv=0:die_after_fork=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp
                       FAIL_REGULAR_EXPRESSION ThreadSanitizer)
endfunction()

foreach(name buffers connect peer run settle threads)
  ovd_client_test(${name})
endforeach()

add_library(lease_fixture STATIC gemm.c norm.c operator.c place.c victim.c)
target_link_libraries(lease_fixture PUBLIC client_fixture ovd_launch)
foreach(name absence arguments backward cache deaths files fork freeze hangs in_place isolated
             reference revoking serving steps threads verdicts)
  ovd_client_test(lease_${name} lease_fixture)
endforeach()

if(OVD_HAVE_CUDA)
  ovd_client_test(gpu ovd_launch)
  ovd_client_test(gpu_faults lease_fixture)
  ovd_client_test(gpu_graphs lease_fixture)
  ovd_client_test(gpu_hangs lease_fixture)
  ovd_client_test(gpu_hopper lease_fixture)
  ovd_client_test(gpu_streams lease_fixture)
  # They time the GPU's work, and make it fault.
  set_tests_properties(client.gpu client.gpu_faults client.gpu_graphs client.gpu_hangs
                       client.gpu_hopper client.gpu_streams PROPERTIES RUN_SERIAL ON)
endif()

# Built here too, so that the project's warnings and linters see them.
foreach(name leased rms_norm)
  add_executable(example_${name} ${PROJECT_SOURCE_DIR}/client/example/${name}.c)
  target_link_libraries(example_${name} PRIVATE ovd::ovd)
endforeach()

add_test(NAME client.installed
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
                 ${PROJECT_SOURCE_DIR}/client/example ${CMAKE_INSTALL_LIBDIR})
set_tests_properties(client.installed PROPERTIES TIMEOUT 600
                     ENVIRONMENT "CC=${CMAKE_C_COMPILER};CFLAGS=${CMAKE_C_FLAGS}")
