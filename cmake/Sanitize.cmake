# OVD_SANITIZE builds everything under a sanitizer. Overrides, which the daemon compiles, are not.

set(OVD_SANITIZE "" CACHE STRING "address (ASan and UBSan), thread, or fuzz (address, with libFuzzer)")

if(OVD_SANITIZE STREQUAL "address")
  set(sanitizers address,undefined)
elseif(OVD_SANITIZE STREQUAL "fuzz")
  set(sanitizers address,undefined,fuzzer-no-link)
elseif(OVD_SANITIZE STREQUAL "thread")
  set(sanitizers thread)
elseif(OVD_SANITIZE)
  message(FATAL_ERROR "OVD_SANITIZE is '${OVD_SANITIZE}': expected address, thread or fuzz")
else()
  return()
endif()

# gcc has no libFuzzer, and beside ASan its UBSan ignores log_path, so the tests would miss reports.
if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "OVD_SANITIZE needs clang: add -DCMAKE_C_COMPILER=clang in a new build folder")
endif()

# In CMAKE_C_FLAGS, so that the test of the installed library builds its programs with them too.
string(APPEND CMAKE_C_FLAGS
       " -fsanitize=${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer")

# Reports need only line numbers, and these builds are quicker without the rest.
add_compile_options(-gline-tables-only)

# gcc's names for the two, which clang 14 lacks.
add_compile_definitions(__SANITIZE_$<IF:$<STREQUAL:${OVD_SANITIZE},thread>,THREAD,ADDRESS>__=1)
