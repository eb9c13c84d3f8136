# The pytest suites. Each is reported as skipped unless some python3 has the modules that it needs.

function(ovd_has_modules result python)
  # Importing torch takes seconds. A bare folder, such as build, has no origin.
  set(code "import importlib.util as u, sys; [u.find_spec(name).origin[0] for name in sys.argv[1:]]")
  execute_process(COMMAND ${python} -c "${code}" ${modules}
                  RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# The other arguments are the modules that the suite needs besides the harness's.
function(ovd_pytest_suite suite)
  set(modules google.protobuf numpy pytest safetensors ${ARGN})
  find_program(python python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin NO_CACHE
               VALIDATOR ovd_has_modules)
  if(python)
    add_test(NAME ${suite} COMMAND ${python} -m pytest tests/${suite}
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  else()
    add_test(NAME ${suite} COMMAND ${CMAKE_COMMAND} -E echo "skipped: no python3 has" ${modules})
  endif()
  set_tests_properties(${suite} PROPERTIES
                       ENVIRONMENT OVD_BUILD=${PROJECT_BINARY_DIR} LABELS pytest RUN_SERIAL ON
                       SKIP_REGULAR_EXPRESSION "^skipped;= [0-9]+ skipped in" TIMEOUT 3600)
endfunction()

ovd_pytest_suite(scenario)
ovd_pytest_suite(gpu)
ovd_pytest_suite(torch torch transformers expecttest)
ovd_pytest_suite(package build kubernetes_validate pip scikit_build_core yaml)
