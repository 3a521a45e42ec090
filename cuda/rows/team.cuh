// A team is a few lanes of a warp that hold one token's row between them, 16 bytes at a time.
#pragma once

#include "cuda/device/dispatch.cuh"
#include "cuda/device/softmax.cuh"

namespace jsa::cuda::rows {

template <typename T_, int kLanes_, int kVectors>
struct Team {
  using T = T_;
  using Real = RealOf<T>;
  static constexpr int kLanes = kLanes_;
  static constexpr int kPerVector = 16 / sizeof(T);
  static constexpr int kSize = kVectors * kPerVector;  // of one lane's share
  // Entries whose loads are in flight together.
  static constexpr int kBatch = kVectors == 1 ? 4 : 1;

  using Sums = Real[kSize];

  JSA_DEVICE static int member() { return threadIdx.x % kLanes; }

  JSA_DEVICE static int column(int i) {
    return (i / kPerVector * kLanes + member()) * kPerVector + i % kPerVector;
  }

  // A lane's share of a row as it is stored; zero past its width, and for a null row.
  struct alignas(16) Row {
    T value[kSize];

    Row() = default;
    JSA_DEVICE Row(const T* row, int width) {
      JSA_UNROLL
      for (int i = 0; i < kSize; i += kPerVector) {
        uint4 bits = {};
        if (row && column(i) < width) bits = __ldg(reinterpret_cast<const uint4*>(row + column(i)));
        memcpy(value + i, &bits, sizeof(bits));
      }
    }
    JSA_DEVICE Real operator[](int i) const { return Real(value[i]); }
  };

  // One head's rows of a tensor.
  struct Head {
    const T* start;
    int64_t stride;
    int width;

    JSA_DEVICE Head(const Tensor& t, int batch, int head)
        : start(t.row<T>(batch, 0, head)), stride(t.token_stride()), width(t.width) {}
    JSA_DEVICE Row operator[](int token) const {
      return Row(token < 0 ? nullptr : start + token * stride, width);
    }
  };

  // Every lane of the warp must call this together.
  JSA_DEVICE static Real dot(const Row& a, const Row& b) {
    Real sum = 0;
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) sum += a[i] * b[i];
    JSA_UNROLL
    for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }

  JSA_DEVICE static void add(Sums& sums, Real weight, const Row& row) {
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) sums[i] += weight * row[i];
  }

  JSA_DEVICE static void store(const Tensor& t, int batch, int token, int head, const Sums& sums,
                               Real factor) {
    Row row;
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) row.value[i] = T(sums[i] * factor);
    JSA_UNROLL
    for (int i = 0; i < kSize; i += kPerVector) {
      if (column(i) >= t.width) continue;
      *reinterpret_cast<uint4*>(t.result_row<T>(batch, token, head) + column(i)) =
          *reinterpret_cast<const uint4*>(row.value + i);
    }
  }

  JSA_DEVICE static void save(Real* target, const Sums& sums, int width) {
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (column(i) < width) target[column(i)] = sums[i];
    }
  }

  JSA_DEVICE static void add_saved(Sums& sums, Real weight, const Real* source, int width) {
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (column(i) < width) sums[i] += weight * source[column(i)];
    }
  }
};

// Calls `body` with the smallest Team that holds the call's rows.
template <typename Body>
cudaError_t with_team(const Problem& p, Body body) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kMostVectors = ceil_div<int>(576 * sizeof(T), 16 * 32);
    const int vectors = greater(p.key.width, p.value.width) * sizeof(T) / 16;
    if (vectors <= 4) return body(Team<T, 4, 1>{});
    if (vectors <= 8) return body(Team<T, 8, 1>{});
    if (vectors <= 16) return body(Team<T, 16, 1>{});
    if (vectors <= 32) return body(Team<T, 32, 1>{});
    if (vectors <= 32 * kMostVectors) return body(Team<T, 32, kMostVectors>{});
    return cudaErrorInvalidValue;
  });
}

}  // namespace jsa::cuda::rows
