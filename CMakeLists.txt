cmake_minimum_required(VERSION 3.26)
project(jax_sparse_attn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

# The folder of an installed Python package, found without importing it.
function(find_python_package result name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "The Python package ${name} is missing: build with pip install")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_folder nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
find_python_package(jaxlib_folder jaxlib)

include_directories("${PROJECT_SOURCE_DIR}")

# Only the modules see jaxlib's headers, whose folder moves with each isolated build. So a build
# folder that is used again keeps its kernels, even for another Python.
function(add_module name)
  # nanobind's own sources compile much sooner as one.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  nanobind_add_module(${name} STABLE_ABI FREE_THREADED NOMINSIZE NB_DOMAIN jax_sparse_attn ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${name} SYSTEM PRIVATE "${jaxlib_folder}/include")
  install(TARGETS ${name} LIBRARY DESTINATION jax_sparse_attn)
endfunction()

add_subdirectory(cpu)

# NVRTC compiles attention's kernels again for each score program.
install(DIRECTORY common cuda DESTINATION jax_sparse_attn/_include
        FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh" PATTERN packed EXCLUDE)

# build_backend/cuda_toolchain.py chooses JSA_NVCC and JSA_CUDA_ARCHS.
if(JSA_NVCC)
  set(CMAKE_CUDA_COMPILER "${JSA_NVCC}")
  if(JSA_NVCC MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
    # nvcc looks in lib64, which NVIDIA's wheels do not have.
    set(CMAKE_CUDA_FLAGS_INIT "-L${CMAKE_MATCH_1}/lib")
    link_directories("${CMAKE_MATCH_1}/lib")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own checks; each target names its own
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  message(STATUS "Building the CUDA kernels for ${JSA_CUDA_ARCHS} with ${JSA_NVCC}")
  add_subdirectory(cuda)
endif()
