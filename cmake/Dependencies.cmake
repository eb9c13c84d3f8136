# Finds the libraries and tools that the build needs, and names all that are missing at once.
# Defines the targets PkgConfig::NAME, and sets PROTOC and PROTOC_GEN_C.

set(missing "")

macro(ovd_need_library name module debian_package)
  pkg_check_modules(${name} IMPORTED_TARGET ${module})
  if(NOT ${name}_FOUND)
    list(APPEND missing ${debian_package})
  endif()
endmacro()

macro(ovd_need_program variable program debian_package)
  find_program(${variable} ${program})
  if(NOT ${variable})
    list(APPEND missing ${debian_package})
  endif()
endmacro()

find_package(Threads REQUIRED)
find_package(PkgConfig)
if(NOT PKG_CONFIG_FOUND)
  list(APPEND missing pkgconf)
endif()
ovd_need_program(PROTOC protoc protobuf-compiler)
ovd_need_program(PROTOC_GEN_C protoc-gen-c protobuf-c-compiler)
ovd_need_library(PROTOBUF_C libprotobuf-c>=1.3 libprotobuf-c-dev)
ovd_need_library(UV libuv>=1.44 libuv1-dev)
ovd_need_library(LMDB lmdb liblmdb-dev)
ovd_need_library(YAML yaml-0.1 libyaml-dev)
ovd_need_library(JANSSON jansson>=2.14 libjansson-dev)
ovd_need_library(SODIUM libsodium libsodium-dev)
ovd_need_library(SECCOMP libseccomp libseccomp-dev)
if(BUILD_TESTING)
  ovd_need_library(CMOCKA cmocka libcmocka-dev)
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "ovd needs system packages that are missing or too old. "
                      "On Debian 12 or Ubuntu 24.04 and later, run:\n"
                      "  sudo apt-get install ${missing}\n")
endif()
