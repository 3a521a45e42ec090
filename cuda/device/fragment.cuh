// A fragment is a warp's 16 rows in the layout of tensor-core accumulators, which every CUDA
// kernel here keeps its scores and results in. Entries 4j and 4j + 1 of a thread are in row
// lane / 4, at columns 8j + 2 (lane % 4) and the next; 4j + 2 and 4j + 3 are eight rows down.
#pragma once

#ifndef __CUDACC_RTC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/params.h"

#define JSA_DEVICE __device__ __forceinline__
#define JSA_UNROLL _Pragma("unroll")

namespace jsa::cuda {

constexpr unsigned kAllLanes = ~0u;

template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Aligned so that it loads and stores in one access, or in as few 16-byte accesses as it takes.
template <typename Element, int kCount>
struct alignas(lesser<int>(sizeof(Element) * kCount, 16)) Vector {
  Element value[kCount];
};

// Volatile, so that addresses for an epilogue are not hoisted to hold registers through the loop.
JSA_DEVICE int lane() {
  unsigned index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  __builtin_assume(index < 32);
  return index;
}

// Hides `x` from the optimiser. In a loop's rare branch, values derived from the result are then
// computed inside the branch, and hold no registers through the loop.
JSA_DEVICE int not_hoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// The shuffle tells the compiler that the index is warp-uniform.
JSA_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

JSA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a cp.async of kBytes from a token's row. Zeros arrive instead if the token is negative or
// the bytes are not `inside` the row. Only copies of 16 bytes can bypass L1.
template <int kBytes = 16>
JSA_DEVICE void start_copy_or_clear(uint32_t target, const void* source, int token, bool inside) {
#define JSA_COPY(CACHE, BYTES)                                                       \
  asm volatile("{\n.reg .pred absent;\nsetp.ge.u32 absent, %2, %3;\ncp.async." CACHE \
               ".shared.global [%0], [%1], " BYTES ", absent;\n}" ::"r"(target),     \
               "l"(source), "r"(token), "r"(inside ? 1u << 31 : 0)                   \
               : "memory")
  if constexpr (kBytes == 16) {
    JSA_COPY("cg", "16");
  } else {
    JSA_COPY("ca", "8");
  }
#undef JSA_COPY
}

template <typename Number>
JSA_DEVICE void start_copy_of_one(Number& target, const Number* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(&target)),
               "l"(source), "n"(sizeof(Number))
               : "memory");
}

JSA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending cp.async groups of this thread.
template <int kPending>
JSA_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Which of the thread's two rows an entry is in.
JSA_DEVICE constexpr int half_of(int entry) { return entry / 2 % 2; }
JSA_DEVICE int fragment_row(int half) { return lane() / 4 + 8 * half; }
JSA_DEVICE int fragment_column(int entry) { return entry / 4 * 8 + lane() % 4 * 2 + entry % 2; }

// Sums over the four lanes that hold a row.
template <typename Real>
JSA_DEVICE Real sum_over_row(Real x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

template <typename Real, int kSize>
JSA_DEVICE void clear(Real (&fragment)[kSize]) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) fragment[i] = 0;
}

template <typename Real, int kSize>
JSA_DEVICE void scale_rows(Real (&fragment)[kSize], const Real (&factor)[2]) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) fragment[i] *= factor[half_of(i)];
}

template <typename T>
JSA_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds to 16 bits. Each four registers are then the A operand of an MMA with k = 16.
template <typename T, int kSize>
JSA_DEVICE void pack(uint32_t (&packed)[kSize / 2], const float (&fragment)[kSize]) {
  JSA_UNROLL
  for (int i = 0; i < kSize / 2; ++i)
    packed[i] = pack_pair<T>(fragment[2 * i], fragment[2 * i + 1]);
}

// stmatrix: writes `packed`'s 16 x 16 elements as four 8 x 8 matrices. `address(row, vector)` gives
// the shared address of each of a row's two 16-byte vectors.
template <typename Address>
JSA_DEVICE void store_matrices(const uint32_t* packed, Address address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address(lane() % 16, lane() / 16)),
               "r"(packed[0]), "r"(packed[1]), "r"(packed[2]), "r"(packed[3])
               : "memory");
#else
  JSA_UNROLL
  for (int i = 0; i < 4; ++i) {
    asm volatile(
        "st.shared.b32 [%0], %1;" ::"r"(address(fragment_row(i % 2), i / 2) + lane() % 4 * 4),
        "r"(packed[i])
        : "memory");
  }
#endif
}

// Writes a packed fragment to a tile in shared memory.
template <typename Tile, int kSize>
JSA_DEVICE void store_packed(Tile& tile, const uint32_t (&packed)[kSize], int first_row,
                             int first_column = 0) {
  JSA_UNROLL
  for (int i = 0; i < kSize; i += 4) {
    store_matrices(packed + i, [&](int row, int vector) {
      return tile.address(first_row + row, first_column / 8 + i / 2 + vector);
    });
  }
}

}  // namespace jsa::cuda
