// From run-time dtypes and head sizes to template arguments, and from there to a launch.
#pragma once

#include "common/program.h"
#include "cuda/device/program.cuh"
#include "cuda/launchers.h"

namespace jsa::cuda {

// Calls `body(T{})`.
template <typename Body>
cudaError_t with_dtype(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return body(__half{});
  return dtype == DType::kFloat32 ? body(float{}) : body(double{});
}

// Calls `body(Config<T, head size>{})`, for a call that the tensor-core kernels can take.
template <template <typename, int> class Config, int... kHeadSizes, typename Body>
cudaError_t with_head_size(const AttentionParams& p, const Launch& launch, Body body) {
  cudaError_t status = cudaErrorInvalidValue;
  const auto start_if_chosen = [&](auto half, auto bfloat) {
    if (launch.head_size == decltype(half)::kHeadSize)
      status = p.dtype == DType::kFloat16 ? body(half) : body(bfloat);
  };
  (start_if_chosen(Config<__half, kHeadSizes>{}, Config<__nv_bfloat16, kHeadSizes>{}), ...);
  return status;
}

template <template <typename, int> class Config, typename Body>
cudaError_t with_config(const AttentionParams& p, const Launch& launch, Body body) {
  return with_head_size<Config, 32, 64, 128, 256>(p, launch, body);
}

// A kernel that is registered in `kernels_of`. Get one from `kListed`.
template <typename Params, typename... More>
struct Kernel {
  void (*const function)(Params, More...);

  explicit Kernel(void (*kernel)(Params, More...)) : function(kernel) {
    kernels_of<Params>().push_back(reinterpret_cast<const void*>(kernel));
  }
};

// Any use of kListed<kernel> registers that kernel when the module is imported.
template <auto kFunction>
inline const Kernel kListed{kFunction};

template <typename... Parameters, typename... Arguments>
cudaError_t start_kernel(Kernel<Parameters...> kernel, dim3 blocks, int threads, int shared_bytes,
                         const Launch& launch, const Arguments&... arguments) {
  if (shared_bytes > 0) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             launch.shared_limit(shared_bytes));
    if (status != cudaSuccess) return status;
  }
  kernel.function<<<blocks, threads, shared_bytes, launch.stream>>>(arguments...);
  return cudaGetLastError();
}

// Starts NVRTC's build of an attention kernel, whose last parameter is the program's Tables.
template <typename Params, typename... Arguments>
cudaError_t start_from_nvrtc(Slot slot, dim3 blocks, int threads, int shared_bytes,
                             const Launch& launch, const Params& p, const Arguments&... arguments) {
  if (!launch.compiled) return cudaErrorInvalidDeviceFunction;
  const Tables none{};
  const ScoreProgram* const program = p.scores.program;
  const void* addresses[] = {&p, &arguments...,
                             program && program->num_tables ? program->tables : none.table};
  return start_compiled(slot, blocks, threads, shared_bytes, launch, const_cast<void**>(addresses));
}

// Starts an attention kernel. With a program, it starts NVRTC's build of the same template instead.
template <typename Params, typename... More, typename... Arguments>
cudaError_t start_attention(Slot slot, Kernel<Params, More...> kernel, dim3 blocks, int threads,
                            int shared_bytes, const Launch& launch, const Params& p,
                            const Arguments&... arguments) {
  static_assert(std::is_same_v<void(More...), void(Arguments..., Tables)>);
  if (!launch.compiled)
    return start_kernel(kernel, blocks, threads, shared_bytes, launch, p, arguments..., Tables{});
  return start_from_nvrtc(slot, blocks, threads, shared_bytes, launch, p, arguments...);
}

}  // namespace jsa::cuda
