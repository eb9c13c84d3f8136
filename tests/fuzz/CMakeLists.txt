# Only OVD_SANITIZE=fuzz links the fuzzers. Every build compiles them, for its warnings and linters.

# Seeds that are protobuf messages are kept as text, in files named TYPE.NAME.txt.
file(GLOB texts CONFIGURE_DEPENDS seeds/messages/*.txt)
foreach(text IN LISTS texts)
  cmake_path(GET text STEM type)
  cmake_path(GET text STEM LAST_ONLY name)
  add_custom_command(
    OUTPUT ${name}.bin
    COMMAND ${PROTOC} --encode=ovd.${type} -I${PROJECT_SOURCE_DIR}/proto child.proto < ${text} > ${name}.bin
    DEPENDS ${text} ${PROJECT_SOURCE_DIR}/proto/child.proto ${PROJECT_SOURCE_DIR}/proto/ovd.proto
    VERBATIM)
  list(APPEND messages ${CMAKE_CURRENT_BINARY_DIR}/${name}.bin)
endforeach()
add_custom_target(fuzzers DEPENDS ${messages})

# libFuzzer learns from the values that are compared, so a run repeats only if addresses do. Some
# containers forbid that.
execute_process(COMMAND setarch -R true RESULT_VARIABLE refused ERROR_QUIET)
if(NOT refused)
  set(fixed_addresses setarch -R)
endif()

# RUNS is the count of inputs in the short run. SEEDS are patterns of files.
function(ovd_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNS" "SOURCES;LIBRARIES;SEEDS;BUILT_SEEDS")
  if(NOT OVD_SANITIZE STREQUAL "fuzz")
    add_library(fuzz_${name} OBJECT fuzz_${name}.c ${arg_SOURCES})
    target_link_libraries(fuzz_${name} PRIVATE ${arg_LIBRARIES})
    return()
  endif()
  add_executable(fuzz_${name} fuzz_${name}.c ${arg_SOURCES})
  target_link_libraries(fuzz_${name} PRIVATE ${arg_LIBRARIES})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})

  if(arg_SEEDS)
    file(GLOB seeds CONFIGURE_DEPENDS ${arg_SEEDS})
  endif()
  list(APPEND seeds ${arg_BUILT_SEEDS})
  list(JOIN seeds , seeds)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(MAKE_DIRECTORY ${folder}/corpus)
  set(flags -seed_inputs=${seeds} -max_len=2048 -timeout=60 -artifact_prefix=${folder}/
            -print_final_stats=1 -print_funcs=0)
  add_test(NAME fuzz.short.${name}
           COMMAND ${fixed_addresses} $<TARGET_FILE:fuzz_${name}> ${flags} -seed=1 -runs=${arg_RUNS})
  add_test(NAME fuzz.long.${name} CONFIGURATIONS long
           COMMAND fuzz_${name} ${flags} -max_total_time=600 ${folder}/corpus)
endfunction()

ovd_fuzzer(frame RUNS 20000 LIBRARIES ovd_proto BUILT_SEEDS ${messages})
ovd_fuzzer(request RUNS 100000 SOURCES accepted_call.c edits.c LIBRARIES ovd_roles
           SEEDS seeds/request/*)
set(verdicts ${messages})
list(FILTER verdicts INCLUDE REGEX "/Verdict\\.[^/]*$")
ovd_fuzzer(guard RUNS 2000 LIBRARIES ovd_roles BUILT_SEEDS ${verdicts})
ovd_fuzzer(policy RUNS 50000 LIBRARIES ovd_policy
           SEEDS seeds/policy/* ${PROJECT_SOURCE_DIR}/policies/*.yaml)
ovd_fuzzer(manifest RUNS 100000 LIBRARIES ovd_registry
           SEEDS seeds/manifest/* ${PROJECT_SOURCE_DIR}/kernels/ops/*/overrides/*/override.yaml)
ovd_fuzzer(safetensors RUNS 50000 LIBRARIES ovctl_parts SEEDS seeds/safetensors/*)
ovd_fuzzer(import RUNS 50000 LIBRARIES ovctl_parts ovd_roles SEEDS seeds/import/*
           BUILT_SEEDS ${CMAKE_CURRENT_BINARY_DIR}/Denial.operator.bin)
