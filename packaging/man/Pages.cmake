# The manual pages are made from the pages under docs/, so the two cannot differ.

find_program(OVD_LOWDOWN lowdown DOC "Turns Markdown into the manual pages")
if(NOT OVD_LOWDOWN)
  message(STATUS "lowdown was not found, so the manual pages are left out")
  return()
endif()

add_custom_target(manual ALL)
string(TIMESTAMP today %Y-%m-%d UTC)

# Builds and installs NAME.SECTION. The other arguments are the Markdown files that make up its
# body, between the synopsis in NAME.md and see-also.md.
function(ovd_manual_page name section)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(folder ${PROJECT_BINARY_DIR}/share/man/man${section})
  set(page ${folder}/${name}.${section})
  set(parts ${here}/${name}.md ${ARGN} ${here}/see-also.md)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${page}
    COMMAND ${here}/page.sh ${OVD_LOWDOWN} ${name} ${section} ${PROJECT_VERSION} ${today} ${parts}
            > ${page}
    DEPENDS ${here}/page.sh ${parts}
    VERBATIM)
  target_sources(manual PRIVATE ${page})
  install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endfunction()

set(reference "")
if(NOT CMAKE_CROSSCOMPILING)
  set(reference ${PROJECT_BINARY_DIR}/ovctl-reference.md)
  add_custom_command(
    OUTPUT ${reference}
    COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/reference.sh $<TARGET_FILE:ovctl> > ${reference}
    DEPENDS ovctl ${CMAKE_CURRENT_LIST_DIR}/reference.sh
    VERBATIM)
endif()

ovd_manual_page(ovd 8 ${PROJECT_SOURCE_DIR}/docs/reference/daemon.md)
ovd_manual_page(ovctl 1 ${PROJECT_SOURCE_DIR}/docs/reference/ovctl.md ${reference})
ovd_manual_page(ovd-run 1 ${PROJECT_SOURCE_DIR}/docs/reference/ovd-run.md)
ovd_manual_page(ovd-policy 5 ${PROJECT_SOURCE_DIR}/docs/reference/policy.md)
