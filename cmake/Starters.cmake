# What `ovctl override new` copies: kernels/ops/OP/starter/BACKEND becomes share/ovd/starters/OP/BACKEND.

foreach(folder IN LISTS OVD_OP_FOLDERS)
  cmake_path(GET folder FILENAME op)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${folder}/starter ${folder}/starter/*/*)
  foreach(file IN LISTS files)
    set(copy share/ovd/starters/${op}/${file})
    cmake_path(GET copy PARENT_PATH destination)
    # The copy is what is installed, since starters share some files through links.
    configure_file(${folder}/starter/${file} ${PROJECT_BINARY_DIR}/${copy} COPYONLY)
    install(FILES ${PROJECT_BINARY_DIR}/${copy} DESTINATION ${destination})
  endforeach()
endforeach()
