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

# The other arguments are the command.
function(ovd_pytest_run name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
                       ENVIRONMENT OVD_BUILD=${PROJECT_BINARY_DIR} LABELS pytest RUN_SERIAL ON
                       SKIP_REGULAR_EXPRESSION "^skipped;= [0-9]+ skipped(, [0-9]+ deselected)? in"
                       TIMEOUT 3600)
endfunction()

# MODULES are those that the suite needs besides the harness's. Where pytest-xdist is installed, a
# PARALLEL suite becomes two tests: SUITE, on every core, and SUITE.serial, for what must run alone.
function(ovd_pytest_suite suite)
  cmake_parse_arguments(PARSE_ARGV 1 arg PARALLEL "" MODULES)
  set(modules google.protobuf numpy pytest safetensors ${arg_MODULES})
  find_program(python python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin NO_CACHE
               VALIDATOR ovd_has_modules)
  if(NOT python)
    ovd_pytest_run(${suite} ${CMAKE_COMMAND} -E echo "skipped: no python3 has" ${modules})
    return()
  endif()

  set(pytest ${python} -m pytest tests/${suite})
  set(modules xdist)
  ovd_has_modules(arg_PARALLEL ${python})
  if(arg_PARALLEL)
    ovd_pytest_run(${suite} ${pytest} -m "not (serial or gpu)" -n auto --dist worksteal)
    ovd_pytest_run(${suite}.serial ${pytest} -m "serial or gpu")
  else()
    ovd_pytest_run(${suite} ${pytest})
  endif()
endfunction()

ovd_pytest_suite(scenario PARALLEL)
ovd_pytest_suite(gpu)
ovd_pytest_suite(torch PARALLEL MODULES torch transformers expecttest)
# Its builds use every core, and most of its tests share one wheel.
ovd_pytest_suite(package MODULES build kubernetes_validate pip scikit_build_core yaml)
