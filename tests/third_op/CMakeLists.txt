# An ovd and an ovctl that know one op more than the shipped ones. An op in kernels/ needs none of
# this. A program's own op_table keeps the linker from taking the one in ovd_kernels.
set(folder ${CMAKE_CURRENT_SOURCE_DIR}/axpy)
add_library(third_op OBJECT)
ovd_add_ops(third_op ${folder})
ovd_add_op_table(third_op ${OVD_OP_FOLDERS} ${folder})

add_executable(third_op_ovd ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(third_op_ovd PRIVATE third_op ovd_roles)
if(OVD_HAVE_CUDA)
  set_target_properties(third_op_ovd PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()

add_executable(third_op_ovctl ${PROJECT_SOURCE_DIR}/client/ovctl/main.c)
target_link_libraries(third_op_ovctl PRIVATE third_op ovctl_parts)
