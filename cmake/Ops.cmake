# An op is a folder with a contract.c, which defines `const struct op FOLDER_op`.

file(GLOB OVD_OP_FOLDERS CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/ops/*/contract.c)
list(TRANSFORM OVD_OP_FOLDERS REPLACE "/contract.c$" "")

# Compiles the ops in the given folders into TARGET, with their CUDA references.
function(ovd_add_ops target)
  foreach(folder IN LISTS ARGN)
    cmake_path(GET folder FILENAME op)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
    target_sources(${target} PRIVATE ${sources})
    if(OVD_HAVE_CUDA)
      set(image ${CMAKE_CURRENT_BINARY_DIR}/${op}.fatbin)
      ovd_add_fatbin(${image} ${folder}/reference_cuda.cu)
      ovd_embed(${target} ${op}_cuda_image ${image})
    endif()
  endforeach()
endfunction()

# Gives TARGET the op_table of the ops in the given folders.
function(ovd_add_op_table target)
  list(TRANSFORM ARGN REPLACE ".*/(.+)" "\\1_op" OUTPUT_VARIABLE ops)
  list(JOIN ops ", " declared)
  list(JOIN ops ", &" listed)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}_op_table.c)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "kernels/contract/op.h"
extern const struct op @declared@;
const struct op *const op_table[] = {&@listed@, NULL};
]])
  target_sources(${target} PRIVATE ${source})
endfunction()
