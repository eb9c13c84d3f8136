# What an operator gets besides the programs: manual pages, completion, and the .deb that `cpack` makes.

set(packaging ${PROJECT_SOURCE_DIR}/packaging)

include(${packaging}/man/Pages.cmake)
if(TARGET manual AND TARGET client_tests)
  add_dependencies(client_tests manual) # client.installed installs the pages too.
endif()
# bash-completion loads the file that is named after the command.
foreach(program ovd ovctl)
  install(FILES ${packaging}/completion/ovd.bash RENAME ${program}
          DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endforeach()

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(build[^/]*|dist|\\.git|\\.venv[^/]*)(/|$)"
                              "/(__pycache__|\\.[a-z]+_cache)/")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
# The service's files have fixed paths. With no install rule, they cannot land outside a prefix.
set(CPACK_PRE_BUILD_SCRIPTS ${packaging}/debian/Stage.cmake)

set(CPACK_PACKAGE_CONTACT "ovd maintainers" CACHE STRING "The Maintainer field of the .deb")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "daemon that runs fast GPU kernels under a watchdog")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "ovd puts each specialised kernel through a trial on each shape, and answers
from a reference kernel when it hangs, faults or is wrong. This package has
the daemon and its service, ovctl, ovd-run, libovd and the headers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# Planners are compiled at run time. The driver and NVRTC often come from outside apt.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "adduser, gcc | c-compiler, libc6-dev | libc-dev")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "liblz4-1, libzstd1")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS bash-completion)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(name conffiles postinst postrm prerm triggers)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${packaging}/debian/${name})
endforeach()
include(CPack)
