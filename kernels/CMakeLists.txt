if(OVD_HAVE_CUDA)
  add_library(ovd_cuda_driver STATIC cuda_driver.c cuda_vmm.c)
  target_link_libraries(ovd_cuda_driver PUBLIC ovd_base ovd_cuda_headers Threads::Threads
                                               ${CMAKE_DL_LIBS})
else()
  add_library(ovd_cuda_driver INTERFACE)
endif()

add_library(ovd_kernels STATIC accuracy.c call.c dtype.c host_launch.c layout.c op.c
                               op_data.c plan.c random.c range.c resize.c row_layout.c
                               shape.c tensor_map.c)
target_link_libraries(ovd_kernels PUBLIC ovd_base ovd_cuda_driver m ${CMAKE_DL_LIBS})
if(OVD_HAVE_CUDA)
  target_sources(ovd_kernels PRIVATE cuda_launch.c)
endif()

ovd_add_ops(ovd_kernels ${OVD_OP_FOLDERS})
ovd_add_op_table(ovd_kernels ${OVD_OP_FOLDERS})

foreach(folder IN LISTS OVD_OP_FOLDERS)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/overrides/*)
  foreach(file IN LISTS files)
    configure_file(${folder}/${file} ${PROJECT_BINARY_DIR}/share/ovd/${file} COPYONLY)
    # The copy is installed, as overrides that share a file do so by a link.
    cmake_path(GET file PARENT_PATH override)
    install(FILES ${PROJECT_BINARY_DIR}/share/ovd/${file} DESTINATION share/ovd/${override})
  endforeach()
endforeach()

install(DIRECTORY include/ TYPE INCLUDE)
