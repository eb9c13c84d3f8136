cmake_minimum_required(VERSION 3.25)
project(ovd VERSION 0.1.0 LANGUAGES C)

option(OVD_CUDA "Build the cuda back end if the CUDA toolkit is found" ON)
option(OVD_WERROR "Treat compiler warnings as errors" OFF)

include(CTest)
include(GNUInstallDirs)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Embed.cmake)
include(cmake/Ops.cmake)
include(cmake/Overrides.cmake)
include(cmake/Sanitize.cmake)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# The build tree is laid out like an installation, so its programs run where they are.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# -UNDEBUG: assertions stay on in every build type.
add_compile_options(-Wall -Wextra -Wshadow -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes
                    -Wvla -Wundef -Wno-missing-field-initializers -UNDEBUG $<$<BOOL:${OVD_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE OVD_VERSION="${PROJECT_VERSION}"
                        OVD_HAVE_CUDA=$<BOOL:${OVD_HAVE_CUDA}>)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(daemon)
add_subdirectory(client/lib)
add_subdirectory(client/ovctl)
add_subdirectory(client/run)
add_subdirectory(client/python)
# To change a RUNPATH when installing, CMake pads it with empty entries, and the loader takes those
# for the current folder. So whatever is installed is linked with its final RUNPATH.
set_target_properties(ovd ovctl ovd-run libovd PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                                                          INSTALL_RPATH_USE_LINK_PATH ON)
if(BUILD_TESTING)
  add_subdirectory(tests)
endif()

install(DIRECTORY docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY policies DESTINATION ${CMAKE_INSTALL_DATADIR}/ovd)
if(NOT SKBUILD)
  include(cmake/Package.cmake)
endif()
