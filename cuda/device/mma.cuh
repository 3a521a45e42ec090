// Wrappers for ldmatrix and the 16-bit mma.sync.
#pragma once

#include "cuda/device/fragment.cuh"

namespace jsa::cuda {

template <bool kTransposed>
JSA_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  }
}

// Adds a 16 x 16 by 16 x 8 product to four entries of a fragment. A lane's `a` has the layout of
// a packed fragment; its `b` is column lane / 4, in the rows that `a` has as columns.
template <typename T>
JSA_DEVICE void multiply_add(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JSA_MMA(NAME)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    JSA_MMA("f16");
  } else {
    JSA_MMA("bf16");
  }
#undef JSA_MMA
}

}  // namespace jsa::cuda
