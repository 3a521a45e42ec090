nanobind_add_module(_cuda STABLE_ABI NOMINSIZE NB_DOMAIN jax_sparse_attn module.cc handlers.cc)
target_link_libraries(_cuda PRIVATE jsa_headers)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN jsa_cuda_archs ", " arch_names)
target_compile_definitions(_cuda PRIVATE JSA_CUDA_ARCHS="${arch_names}")
install(TARGETS _cuda LIBRARY DESTINATION jax_sparse_attn)

function(add_kernels name architectures)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(${name} PRIVATE jsa_headers)
  target_compile_options(${name} PRIVATE -Xfatbin=-compress-all)
  target_link_libraries(_cuda PRIVATE ${name})
endfunction()

if("90a" IN_LIST jsa_cuda_archs)
  add_kernels(jsa_hopper 90a-real hopper/forward.cu hopper/backward.cu hopper/query_gradient.cu
    hopper/tangent.cu hopper/gathered.cu)
  target_compile_definitions(_cuda PRIVATE JSA_HAS_HOPPER_KERNELS)
endif()

# The oldest architecture also goes in as PTX, which the driver compiles for newer chips.
list(TRANSFORM jsa_cuda_archs APPEND "-real" OUTPUT_VARIABLE portable_archs)
list(GET jsa_cuda_archs 0 oldest)
if(oldest MATCHES "^[0-9]+$")
  list(APPEND portable_archs ${oldest}-virtual)
endif()
add_kernels(jsa_portable "${portable_archs}"
  prepare_backward.cu mma/forward.cu mma/backward.cu general/forward.cu general/backward.cu
  rows/forward.cu rows/backward.cu rows/products.cu rows/softmax.cu rows/transpose.cu
  blocks/products.cu packed/product.cu packed/very_sparse.cu mma/tangent.cu gathered/mma_teams.cu)
