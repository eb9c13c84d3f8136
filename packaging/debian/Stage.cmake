# Run by cpack once the installation is staged: adds what only a system's package has.

if(NOT CPACK_GENERATOR STREQUAL DEB)
  return()
endif()

set(root ${CPACK_TEMPORARY_DIRECTORY})
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH packaging)

file(COPY ${packaging}/systemd/ovd.service DESTINATION ${root}/usr/lib/systemd/system)
file(COPY ${packaging}/seed-state DESTINATION ${root}/usr/libexec/ovd)
configure_file(${packaging}/systemd/ovd.default ${root}/etc/default/ovd COPYONLY)

# The shipped policy, without its opening advice on where to copy it.
file(READ ${packaging}/../policies/default.yaml policy)
string(FIND "${policy}" "\nversion:" start)
string(SUBSTRING "${policy}" ${start} -1 policy)
file(WRITE ${root}/etc/ovd/policy.yaml
     "# The policy of ovd.service: see ovd-policy(5). A saved change takes effect within a second."
     "${policy}")

file(GLOB pages ${root}/usr/share/man/man?/*)
if(NOT pages)
  message(FATAL_ERROR "The Debian package needs the manual pages, which this build left out. "
                      "Install lowdown, then configure and build again.")
endif()
execute_process(COMMAND gzip -9n ${pages} COMMAND_ERROR_IS_FATAL ANY)
# Whatever the builder's umask, the service's user must be able to read it all.
execute_process(COMMAND chmod -R u=rwX,go=rX ${root} COMMAND_ERROR_IS_FATAL ANY)
