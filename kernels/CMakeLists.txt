# The ops, with their contracts, references and checks. Nothing here calls CUDA or loads code.
file(GLOB sources CONFIGURE_DEPENDS contract/*.c check/*.c)
add_library(ovd_kernels STATIC ${sources})
target_link_libraries(ovd_kernels PUBLIC ovd_base m)
ovd_add_ops(ovd_kernels ${OVD_OP_FOLDERS})
ovd_add_op_table(ovd_kernels ${OVD_OP_FOLDERS})

# Running a plan: for executors and libovd.
file(GLOB sources CONFIGURE_DEPENDS launch/*.c)
if(NOT OVD_HAVE_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cuda_[a-z_]*\\.c$")
endif()
add_library(ovd_launch STATIC ${sources})
target_link_libraries(ovd_launch PUBLIC ovd_kernels ovd_cuda_headers Threads::Threads
                                        ${CMAKE_DL_LIBS})

install(DIRECTORY include/ TYPE INCLUDE)
