add_module(_cuda module.cc handlers.cc compiled.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN JSA_CUDA_ARCHS ", " arch_names)
target_compile_definitions(_cuda PRIVATE JSA_CUDA_ARCHS="${arch_names}")

function(add_kernels name architectures)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(${name} PRIVATE -Xfatbin=-compress-all)
  target_link_libraries(_cuda PRIVATE ${name})
endfunction()

if("90a" IN_LIST JSA_CUDA_ARCHS)
  add_kernels(jsa_hopper 90a-real hopper/forward.cu hopper/backward.cu hopper/query_gradient.cu
    hopper/tangent.cu hopper/gathered.cu hopper/latent.cu hopper/ranks.cu hopper/paged.cu
    hopper/general.cu)
  target_compile_definitions(_cuda PRIVATE JSA_HAS_HOPPER_KERNELS)
endif()

# These kernels need nothing that is special to one chip, as 90a's instructions are. So the oldest
# architecture also goes in as PTX, which the driver compiles for any newer one.
list(TRANSFORM JSA_CUDA_ARCHS REPLACE "[af]$" "" OUTPUT_VARIABLE portable_archs)
list(GET portable_archs 0 oldest)
list(TRANSFORM portable_archs APPEND "-real")
list(APPEND portable_archs ${oldest}-virtual)
add_kernels(jsa_portable "${portable_archs}"
  prepare_backward.cu exact_sums.cu
  mma/forward.cu mma/backward.cu mma/tangent.cu mma/short.cu general/tiles.cu
  rows/forward.cu rows/backward.cu rows/tangents.cu rows/products.cu rows/softmax.cu
  rows/transpose.cu blocks/products.cu packed/product.cu packed/very_sparse.cu gathered/mma_sync.cu
  gathered/key_sums.cu gathered/merge_entries.cu gathered/paged.cu gathered/split_keys.cu
  gathered/decode.cu general/paged.cu selection/ranks.cu selection/best_keys.cu)
