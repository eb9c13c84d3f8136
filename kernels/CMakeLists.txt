# libovd links the driver's table without the ops, so it is a library of its own.
if(OVD_HAVE_CUDA)
  add_library(ovd_cuda_driver STATIC cuda_driver.c cuda_vmm.c)
  target_link_libraries(ovd_cuda_driver PUBLIC ovd_base ovd_cuda_headers Threads::Threads
                                               ${CMAKE_DL_LIBS})
else()
  add_library(ovd_cuda_driver INTERFACE)
endif()

add_library(ovd_kernels STATIC accuracy.c call.c dtype.c layout.c op.c plan.c random.c shape.c)
target_link_libraries(ovd_kernels PUBLIC ovd_base ovd_cuda_driver m)
if(OVD_HAVE_CUDA)
  target_sources(ovd_kernels PRIVATE cuda_launch.c)
endif()

# Each folder with a contract.c is an op: its C files, its CUDA reference and its overrides.
file(GLOB contracts CONFIGURE_DEPENDS */contract.c)
foreach(contract IN LISTS contracts)
  cmake_path(GET contract PARENT_PATH folder)
  cmake_path(GET folder FILENAME op)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  target_sources(ovd_kernels PRIVATE ${sources})
  if(OVD_HAVE_CUDA)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${op}.fatbin)
    ovd_add_fatbin(${image} ${folder}/reference_cuda.cu)
    ovd_embed(ovd_kernels ${op}_cuda_image ${image})
  endif()

  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/overrides/*)
  foreach(file IN LISTS files)
    configure_file(${folder}/${file} ${PROJECT_BINARY_DIR}/share/ovd/${file} COPYONLY)
  endforeach()
  install(DIRECTORY ${folder}/overrides DESTINATION share/ovd)
endforeach()

install(DIRECTORY include/ TYPE INCLUDE)
