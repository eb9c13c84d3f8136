set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# Generates NAME.pb-c.c and .h from NAME.proto, as a part of TARGET.
function(ovd_add_proto target name)
  add_custom_command(
    OUTPUT ${generated}/${name}.pb-c.c ${generated}/${name}.pb-c.h
    COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} --c_out=${generated}
            -I${CMAKE_CURRENT_SOURCE_DIR} ${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  target_sources(${target} PRIVATE ${generated}/${name}.pb-c.c)
endfunction()

add_library(ovd_proto STATIC frame.c socket_path.c)
ovd_add_proto(ovd_proto ovd)
ovd_add_proto(ovd_proto offline)
ovd_add_proto(ovd_proto child)
target_include_directories(ovd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(ovd_proto PUBLIC ovd_base PkgConfig::PROTOBUF_C)

install(FILES ovd.proto DESTINATION ${CMAKE_INSTALL_DATADIR}/ovd)
