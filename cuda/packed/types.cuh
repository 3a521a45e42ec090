// What the two kernels of the packed product share, such as the dtypes that they are compiled for.
#pragma once

#include "common/packed.h"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::packed {

template <typename T, typename V>
using ResultOf = std::conditional_t<sizeof(V) == 1, float, T>;

// Keeps an address in registers, where the compiler would recompute it at each use.
template <typename Address>
JSA_DEVICE Address opaque(Address address) {
  if constexpr (sizeof(Address) == 8) {
    asm("" : "+l"(address));
  } else {
    asm("" : "+r"(address));
  }
  return address;
}

// Calls `body(T{}, V{})`, for the vectors' type and the nonzeros'.
template <typename Body>
cudaError_t with_types(const PackedParams& p, Body body) {
  const auto with_half = [&](auto half) {
    return p.stored == Stored::kInt8 ? body(half, int8_t{}) : body(half, half);
  };
  if (p.dtype == DType::kBFloat16) return with_half(__nv_bfloat16{});
  if (p.dtype == DType::kFloat16) return with_half(__half{});
  if (p.stored == Stored::kBFloat16) return body(float{}, __nv_bfloat16{});
  if (p.stored == Stored::kFloat16) return body(float{}, __half{});
  return p.stored == Stored::kFloat32 ? body(float{}, float{}) : body(float{}, int8_t{});
}

// Whether visiting the nonzeros alone is faster than expanding the rows.
bool is_very_sparse(const PackedParams& p);
cudaError_t very_sparse_product(const PackedParams& p, const Launch& launch);

}  // namespace jsa::cuda::packed
