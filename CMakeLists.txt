cmake_minimum_required(VERSION 3.26)
project(jax_sparse_attn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

# The folder of an installed Python package, or "", found without importing it.
function(find_python_package result name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_folder nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
find_python_package(jaxlib_folder jaxlib)
if(NOT jaxlib_folder)
  message(FATAL_ERROR "jaxlib, which holds the XLA FFI headers, is missing: build with pip install")
endif()

add_library(jsa_headers INTERFACE)
target_include_directories(jsa_headers INTERFACE "${PROJECT_SOURCE_DIR}")
target_include_directories(jsa_headers SYSTEM INTERFACE "${jaxlib_folder}/include")

add_subdirectory(cpu)

include(cuda/toolchain.cmake)
if(CMAKE_CUDA_COMPILER_LOADED)
  add_subdirectory(cuda)
endif()
