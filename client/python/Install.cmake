# Installs the package where ovd-run looks for it. No Python has that folder on its path: ovd-run
# gives it to a job whose Python lacks ovd.

cmake_path(SET installed NORMALIZE ${CMAKE_INSTALL_DATADIR}/ovd/python/ovd)

foreach(name IN LISTS names ITEMS version.txt include/ovd.h include/ovd_guard.h)
  cmake_path(GET name PARENT_PATH folder)
  install(FILES ${package}/${name} DESTINATION ${installed}/${folder})
endforeach()

# Installs the package's FOLDER/NAME as a relative link to the file of that name in HOME.
function(ovd_install_link folder name home)
  file(RELATIVE_PATH target ${CMAKE_INSTALL_FULL_DATADIR}/ovd/python/ovd/${folder} ${home}/${name})
  file(CREATE_LINK ${target} ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name} DESTINATION ${installed}/${folder})
endfunction()

ovd_install_link(bin ovd-run ${CMAKE_INSTALL_FULL_BINDIR})
ovd_install_link(bin ovctl ${CMAKE_INSTALL_FULL_BINDIR})
ovd_install_link(lib libovd.so.1 ${CMAKE_INSTALL_FULL_LIBDIR})
