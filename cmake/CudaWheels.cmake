# For a build by pip, which must not lack the cuda back end unless it was asked to. If there is no
# toolkit that will do, this sets cuda_compiler and the CUDAToolkit_ variables from NVIDIA's wheels.

set(OVD_CUDA_WHEELS "" CACHE STRING "12 or 13, to take that CUDA from wheels and ignore any toolkit")
set(cuda_wheels ${Python_EXECUTABLE} -B
                ${CMAKE_CURRENT_LIST_DIR}/../client/python/backend/cuda_wheels.py)

# Sets `problem` to why the toolkit will not do, or to nothing.
function(ovd_check_toolkit)
  set(toolkit "${CUDAToolkit_NVCC_EXECUTABLE} is CUDA ${CUDAToolkit_VERSION}")
  execute_process(COMMAND ${cuda_wheels} driver OUTPUT_VARIABLE driver
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(problem "")
  if(OVD_CUDA_WHEELS)
    set(problem "OVD_CUDA_WHEELS is ${OVD_CUDA_WHEELS}")
  elseif(NOT CUDAToolkit_FOUND)
    set(problem "there is no CUDA toolkit")
  elseif(CUDAToolkit_VERSION VERSION_LESS oldest_cuda)
    set(problem "${toolkit}, and ovd needs CUDA ${oldest_cuda} or later")
  elseif(driver AND driver LESS CUDAToolkit_VERSION_MAJOR
         AND NOT CUDAToolkit_ROOT AND NOT DEFINED ENV{CUDAToolkit_ROOT})
    set(problem "${toolkit}, and the driver is for CUDA ${driver}")
  else()
    # A toolkit may be installed in part, or be too old for the system's compiler or C library.
    set(sample ${CMAKE_BINARY_DIR}/toolkit_check.cu)
    file(WRITE ${sample} "#include <cuda_bf16.h>\n#include <nvJitLink.h>\n#include <nvrtc.h>\n")
    list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
    execute_process(COMMAND ${cuda_compiler} ${includes} --ptx -o ${sample}.ptx ${sample}
                    RESULT_VARIABLE failed ERROR_VARIABLE said OUTPUT_QUIET)
    if(failed)
      string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" said "${said}")
      set(problem "${toolkit}, and cannot compile (${said})")
    endif()
  endif()
  return(PROPAGATE problem)
endfunction()

ovd_check_toolkit()
if(NOT problem)
  return()
endif()

execute_process(COMMAND ${cuda_wheels} locate ${OVD_CUDA_WHEELS} RESULT_VARIABLE failed
                OUTPUT_VARIABLE wheels ERROR_VARIABLE cure)
if(failed)
  message(FATAL_ERROR "ovd cannot build its cuda back end: ${problem}, and NVIDIA's wheels are "
                      "missing or of different releases. pip fetches them itself, unless it is given "
                      "--no-build-isolation. With that option, first run:\n  ${cure}"
                      "Or name a toolkit, or build the host back end only, which serves no GPU, by "
                      "giving pip one of:\n"
                      "  -Ccmake.define.CUDAToolkit_ROOT=FOLDER\n  -Ccmake.define.OVD_CUDA=OFF\n")
endif()
message(STATUS "Taking CUDA from NVIDIA's wheels, since ${problem}")
set(CUDAToolkit_FOUND ON)
string(JSON cuda_compiler GET "${wheels}" compiler)
string(JSON CUDAToolkit_VERSION GET "${wheels}" version)
string(JSON CUDAToolkit_INCLUDE_DIRS GET "${wheels}" includes)
# The daemon looks for NVRTC here last. The wheels' own folder goes when the build ends.
set(CUDAToolkit_LIBRARY_DIR /usr/local/cuda/lib64)
