# Finds the CUDA toolkit. Nothing links against it: the driver and NVRTC are loaded at run time.
# Sets OVD_HAVE_CUDA, and defines the target ovd_cuda_headers and the function ovd_add_fatbin.

add_library(ovd_cuda_headers INTERFACE)
set(OVD_HAVE_CUDA OFF)
set(oldest_cuda 12.6)
if(OVD_CUDA)
  find_package(CUDAToolkit QUIET)
  set(cuda_compiler ${CUDAToolkit_NVCC_EXECUTABLE})
  if(SKBUILD)
    include(${CMAKE_CURRENT_LIST_DIR}/CudaWheels.cmake)
  endif()
endif()
if(NOT CUDAToolkit_FOUND)
  message(STATUS "No CUDA toolkit in use: building the host back end only")
  return()
endif()

# Not left to find_package, which would take an older toolkit for none.
if(CUDAToolkit_VERSION VERSION_LESS oldest_cuda)
  message(FATAL_ERROR "ovd needs CUDA ${oldest_cuda} or later, but ${CUDAToolkit_NVCC_EXECUTABLE} is "
                      "CUDA ${CUDAToolkit_VERSION}. Name a later toolkit with -DCUDAToolkit_ROOT=FOLDER "
                      "in a new build folder, or build the host back end only with -DOVD_CUDA=OFF.")
endif()

set(OVD_HAVE_CUDA ON)
target_include_directories(ovd_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})

execute_process(COMMAND ${cuda_compiler} --list-gpu-code
                OUTPUT_VARIABLE known_archs COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known_archs "${known_archs}")
list(FILTER known_archs INCLUDE REGEX "^([89].|...)$")
set(OVD_CUDA_ARCHS "${known_archs}" CACHE STRING "Architectures of the reference kernels")
message(STATUS "CUDA ${CUDAToolkit_VERSION}: reference kernels for ${OVD_CUDA_ARCHS}")

# Compiles SOURCE to machine code for each architecture. No PTX, so the driver never compiles.
function(ovd_add_fatbin output source)
  list(TRANSFORM OVD_CUDA_ARCHS REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0"
       OUTPUT_VARIABLE targets)
  add_custom_command(
    OUTPUT ${output}
    # With --threads, nvcc fails if the path of its temporary folder has a space.
    COMMAND ${CMAKE_COMMAND} -E env TMPDIR=.
            ${cuda_compiler} --fatbin --threads 0 -std=c++17 ${targets}
            $<$<BOOL:${OVD_WERROR}>:--Werror=all-warnings>
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/kernels/include
            -MD -MF ${output}.d -o ${output} ${source}
    DEPENDS ${source}
    DEPFILE ${output}.d
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()
