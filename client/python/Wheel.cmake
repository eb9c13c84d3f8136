# A wheel is an ordinary installation whose prefix is the package's folder, with the Python files and
# the libraries that the programs link added to it.

foreach(name IN LISTS names ITEMS version.txt include/ovd_guard.h)
  cmake_path(GET name PARENT_PATH folder)
  cmake_path(SET folder NORMALIZE ./${folder})
  install(FILES ${package}/${name} DESTINATION ${folder})
endforeach()

# Assertions name their source files, and pip builds in a temporary folder.
get_property(folders DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTY SUBDIRECTORIES)
foreach(folder IN LISTS folders)
  get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
  set_property(TARGET ${targets} APPEND PROPERTY COMPILE_OPTIONS
               -ffile-prefix-map=${PROJECT_SOURCE_DIR}/= -ffile-prefix-map=${PROJECT_BINARY_DIR}/=)
endforeach()

option(OVD_SHIM "Compile the shim into the wheel, if PyTorch is installed" ON)
if(OVD_SHIM)
  add_custom_target(shim ALL
                    COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_LIST_DIR}/backend/package_shim.py
                            ${PROJECT_BINARY_DIR}/python
                    VERBATIM)
  add_dependencies(shim python_package)
  install(DIRECTORY ${package}/torch/compiled DESTINATION torch OPTIONAL)
endif()

install(FILES ovd-run.pth DESTINATION ${SKBUILD_PLATLIB_DIR})

# libovd and ovd-run link nothing that these two do not.
install(TARGETS ovd ovctl RUNTIME_DEPENDENCIES
        PRE_INCLUDE_REGEXES "^lib(jansson|lmdb|protobuf-c|seccomp|sodium|uv|yaml)[-.]"
        PRE_EXCLUDE_REGEXES ".")
# The licence notices of the very builds that are bundled.
foreach(library jansson lmdb protobuf-c seccomp sodium uv1 yaml)
  install(FILES /usr/share/doc/lib${library}-dev/copyright DESTINATION notices RENAME ${library}.txt
          OPTIONAL)
endforeach()
set_property(TARGET libovd PROPERTY INSTALL_RPATH $ORIGIN)
set_property(TARGET ovctl ovd-run PROPERTY INSTALL_RPATH $ORIGIN/../lib)

# NVRTC and nvJitLink: first where PyTorch's dependencies put them, then in the toolkit.
set(search_path $ORIGIN/../lib)
if(OVD_HAVE_CUDA)
  foreach(folder cu13 cuda_nvrtc nvjitlink)
    list(APPEND search_path $ORIGIN/../../nvidia/${folder}/lib)
  endforeach()
  list(APPEND search_path ${CUDAToolkit_LIBRARY_DIR})
endif()
set_property(TARGET ovd PROPERTY INSTALL_RPATH ${search_path})
# NVRTC loads libnvrtc-builtins by name. A program's RPATH applies to that, and its RUNPATH does not.
target_link_options(ovd PRIVATE LINKER:--disable-new-dtags)
