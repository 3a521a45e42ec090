// From run-time dtypes and head sizes to template arguments, and from there to a launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/device/fragment.cuh"
#include "cuda/launch.h"

namespace jsa::cuda {

// Calls `body(T{})`.
template <typename Body>
cudaError_t with_dtype(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return body(__half{});
  return dtype == DType::kFloat32 ? body(float{}) : body(double{});
}

// Calls `body(Config<T, head size, kVariant>{})`, for a call that the tensor-core kernels can take.
template <template <typename, int, Variant> class Config, Variant kVariant, typename Body>
cudaError_t with_config(const AttentionParams& p, const Launch& launch, Body body) {
  const auto with_head_size = [&](auto element) {
    using T = decltype(element);
    switch (launch.head_size) {
      case 32:
        return body(Config<T, 32, kVariant>{});
      case 64:
        return body(Config<T, 64, kVariant>{});
      case 128:
        return body(Config<T, 128, kVariant>{});
      case 256:
        return body(Config<T, 256, kVariant>{});
      default:
        return cudaErrorInvalidValue;
    }
  };
  return p.dtype == DType::kFloat16 ? with_head_size(__half{}) : with_head_size(__nv_bfloat16{});
}

// The same with the plain variant where that will do, and else with kOther.
template <template <typename, int, Variant> class Config, Variant kOther, typename Body>
cudaError_t with_variant(const AttentionParams& p, const Launch& launch, Body body) {
  return p.scores.any_options() ? with_config<Config, kOther>(p, launch, body)
                                : with_config<Config, Variant::kPlain>(p, launch, body);
}

// Made by `kListed`.
template <typename Params, typename... More>
struct Kernel {
  void (*const function)(Params, More...);

  explicit Kernel(void (*kernel)(Params, More...)) : function(kernel) {
    kernels_of<Params>().push_back(reinterpret_cast<const void*>(kernel));
  }
};

// Naming a kernel so puts it in `kernels_of` its parameters, when the module is imported.
template <auto kFunction>
inline const Kernel kListed{kFunction};

template <typename... Parameters, typename... Arguments>
cudaError_t start_kernel(Kernel<Parameters...> kernel, dim3 blocks, int threads, int shared_bytes,
                         const Launch& launch, const Arguments&... arguments) {
  if (shared_bytes > 0) {
    // The limit is shared by all threads, so it is always the device's and never this call's.
    const cudaError_t status = cudaFuncSetAttribute(
        kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.most_shared_bytes);
    if (status != cudaSuccess) return status;
  }
  kernel.function<<<blocks, threads, shared_bytes, launch.stream>>>(arguments...);
  return cudaGetLastError();
}

#define JSA_RETURN_IF_ERROR(call)                                                \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

}  // namespace jsa::cuda
