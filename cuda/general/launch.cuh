// What the launchers of the general kernels share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/general/products.cuh"

namespace jsa::cuda::general {

// Calls `body` with a null pointer to the Products for the call. TF32 holds 16-bit inputs exactly.
template <typename Body>
cudaError_t with_products(const AttentionParams& p, Body body) {
  if (p.dtype == DType::kFloat32 && !p.allow_tf32) {
    return body(static_cast<Products<float, false>*>(nullptr));
  }
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return body(static_cast<Products<T, !std::is_same_v<T, double>>*>(nullptr));
  });
}

}  // namespace jsa::cuda::general
