include(CMakePackageConfigHelpers)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(ovd_client STATIC ${sources})
target_include_directories(ovd_client PUBLIC .)
target_link_libraries(ovd_client PUBLIC ovd_proto ovd_launch)

add_library(libovd SHARED $<TARGET_OBJECTS:ovd_client>)
add_library(ovd::ovd ALIAS libovd)
target_include_directories(libovd INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(libovd PRIVATE ovd_proto ovd_launch)
# nodelete: the watcher's threads must not lose their code to a dlclose.
target_link_options(libovd PRIVATE LINKER:-z,nodelete
                    LINKER:--as-needed,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libovd.map)
set_target_properties(libovd PROPERTIES OUTPUT_NAME ovd EXPORT_NAME ovd SOVERSION 1
                      LINKER_LANGUAGE C PUBLIC_HEADER ovd.h
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libovd.map)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ovd)
install(TARGETS libovd EXPORT ovd LIBRARY PUBLIC_HEADER
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT ovd NAMESPACE ovd:: FILE ovd-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(ovd-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ovd-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/ovd-config-version.cmake
        DESTINATION ${package_dir})

# ovd.pc finds everything from its own folder, so an installation can be moved.
file(RELATIVE_PATH includedir_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(ovd.pc.in ovd.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ovd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(DIRECTORY ../example DESTINATION ${CMAKE_INSTALL_DOCDIR})
