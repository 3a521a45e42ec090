nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NB_DOMAIN jax_sparse_attn module.cc handlers.cc)
target_link_libraries(_cpu PRIVATE jsa_headers)
install(TARGETS _cpu LIBRARY DESTINATION jax_sparse_attn)

function(add_instruction_set name)
  add_library(jsa_cpu_${name} OBJECT kernels.cc)
  target_link_libraries(jsa_cpu_${name} PRIVATE jsa_headers)
  target_compile_definitions(jsa_cpu_${name} PRIVATE JSA_ISA=${name})
  target_compile_options(jsa_cpu_${name} PRIVATE
    -O3 -ffp-contract=fast -fno-math-errno -fopenmp-simd -Wall -Wextra ${ARGN})
  target_link_libraries(_cpu PRIVATE jsa_cpu_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
