include("${CMAKE_CURRENT_LIST_DIR}/ovd-targets.cmake")
