# Links FILE into TARGET as `extern const char SYMBOL[]`, with a NUL byte after its last.
function(ovd_embed target symbol file)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.c)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
__asm__(".pushsection .rodata\n.balign 16\n.globl @symbol@\n.hidden @symbol@\n"
        "@symbol@: .incbin \"@file@\"\n.byte 0\n.popsection");
]])
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS ${file})
  target_sources(${target} PRIVATE ${source})
endfunction()
