// Products for any dtype and head size. Operands pass through shared memory in square chunks, so
// the head size is a run-time value. A block holds two chunks' worth of a result's columns; wider
// results take more blocks, each of which forms the scores again.
#pragma once

#include "common/masking.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda::general {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kOwnRows = 16 * kWarps;

// Rows of one head, from `first_place` on.
struct Rows {
  const Tensor& tensor;
  int batch, first_place, head;
  const uint32_t* key_mask = nullptr;  // the rows that it excludes read as zeros
};

// kTf32 rounds the factors to 10 bits for the tensor cores; otherwise all is done in Real.
template <typename T_, bool kTf32>
class Products {
 public:
  using T = T_;
  using Real = RealOf<T>;
  static constexpr int kChunk = sizeof(Real) == 8 ? 32 : 64;
  static constexpr int kResultChunks = 2;
  static constexpr int kResultColumns = kResultChunks * kChunk;
  using Fragment = Real[kChunk / 2];
  using Result = Fragment[kResultChunks];

  // The whole block must call `a_bt` and `add_a_b` together, but only `active` warps compute.

  // result = own @ streamed.T, where `own` is this warp's 16 rows.
  JSA_DEVICE void a_bt(Fragment& result, const Rows& own, const Rows& streamed, bool active) {
    clear(result);
    for (int column = 0; column < own.tensor.width; column += kChunk) {
      __syncthreads();
      if (active) copy<16, 32>(left_[warp()], own, column, lane());
      copy<kChunk, kThreads>(right_, streamed, column, threadIdx.x);
      __syncthreads();
      if (active) multiply_add<true>(result, lesser(kChunk, own.tensor.width - column));
    }
  }

  // sums += a @ streamed[:, first_column : first_column + kResultColumns]
  JSA_DEVICE void add_a_b(Result& sums, const Fragment& a, const Rows& streamed, int first_column,
                          bool active) {
    __syncwarp();
    JSA_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) {
      left_[warp()][fragment_row(half_of(i))][fragment_column(i)] = factor(a[i]);
    }
    JSA_UNROLL
    for (int chunk = 0; chunk < kResultChunks; ++chunk) {
      const int column = first_column + chunk * kChunk;
      if (column >= streamed.tensor.width) break;
      __syncthreads();
      copy<kChunk, kThreads>(right_, streamed, column, threadIdx.x);
      __syncthreads();
      if (active) multiply_add<false>(sums[chunk], kChunk);
    }
  }

  // If the result accumulates, what it held is scaled by `earlier_factor` and added: see RowTotals.
  JSA_DEVICE static void store(const Result& sums, const Real (&scale)[2], const Rows& target,
                               int first_column, Real earlier_factor = 1) {
    if (std::is_same_v<T, __half> && target.tensor.is_wide)
      return store_as<Real>(sums, scale, target, first_column, earlier_factor);
    store_as<T>(sums, scale, target, first_column, earlier_factor);
  }

 private:
  template <typename Stored>
  JSA_DEVICE static void store_as(const Result& sums, const Real (&scale)[2], const Rows& target,
                                  int first_column, Real earlier_factor) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real row_factor = __shfl_sync(kAllLanes, earlier_factor, half, /*width=*/4);
      const int token =
          target.tensor.address(target.batch, target.first_place + fragment_row(half));
      if (token < 0) continue;
      Stored* const row = target.tensor.result_row<Stored>(target.batch, token, target.head);
      JSA_UNROLL
      for (int i = 2 * half; i < kResultColumns / 2; i += 4) {
        const int column = first_column + fragment_column(i);
        const Real* entries = &sums[i / (kChunk / 2)][i % (kChunk / 2)];
        if (column >= target.tensor.width) continue;
        auto& pair = *reinterpret_cast<Vector<Stored, 2>*>(row + column);
        const auto joined = [&](int e) {
          const Real earlier = target.tensor.accumulates ? row_factor * Real(pair.value[e]) : 0;
          return Stored(entries[e] * scale[half] + earlier);
        };
        pair = {{joined(0), joined(1)}};
      }
    }
  }

  // 16 bytes of padding put the rows of a fragment in different banks.
  using SharedRow = Real[kChunk + 16 / sizeof(Real)];

  JSA_DEVICE static Real factor(Real x) {
    if constexpr (kTf32) {
      uint32_t rounded;
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
      return __uint_as_float(rounded);
    } else {
      return x;
    }
  }

  // Copies a chunk to shared memory. Places with no token and columns past the width become zero.
  template <int kRows, int kCopiers>
  JSA_DEVICE static void copy(SharedRow* target, const Rows& source, int first_column, int copier) {
    constexpr int kPerRow = kChunk / 4;
    const int own_row = copier / kPerRow, column = copier % kPerRow * 4;
    const Tensor& tensor = source.tensor;
    const T* const start = tensor.row<T>(source.batch, 0, source.head) + first_column + column;
    const int first_place = source.first_place + own_row;
    int tokens[kRows * kPerRow / kCopiers];
    JSA_UNROLL
    for (int down = 0; down < kRows; down += kCopiers / kPerRow)
      tokens[down * kPerRow / kCopiers] = first_place + down;
    if (tensor.addresses) {
      JSA_UNROLL
      for (int& token : tokens) token = tensor.address(source.batch, token);
    }
    JSA_UNROLL
    for (int down = 0; down < kRows; down += kCopiers / kPerRow) {
      Vector<Real, 4> wide = {};
      const unsigned token = tokens[down * kPerRow / kCopiers];
      if (token < static_cast<unsigned>(tensor.tokens) && first_column + column < tensor.width &&
          !is_excluded(source.key_mask, first_place + down)) {
        const auto stored =
            *reinterpret_cast<const Vector<T, 4>*>(start + token * tensor.token_stride());
        JSA_UNROLL
        for (int e = 0; e < 4; ++e) wide.value[e] = factor(Real(stored.value[e]));
      }
      *reinterpret_cast<Vector<Real, 4>*>(&target[own_row + down][column]) = wide;
    }
  }

  // sums += left_ @ right_, or @ right_.T. `depth` is a multiple of 8.
  template <bool kTransposed>
  JSA_DEVICE void multiply_add(Fragment& sums, int depth) const {
    const auto right = [&](int k, int column) {
      return kTransposed ? right_[column][k] : right_[k][column];
    };
    const SharedRow* const left = left_[warp()] + fragment_row(0);
    _Pragma("unroll 1")
    for (int first = 0; first < depth; first += 8) {
      if constexpr (kTf32) {
        const int k = first + lane() % 4;
        const uint32_t a[] = {__float_as_uint(left[0][k]), __float_as_uint(left[8][k]),
                              __float_as_uint(left[0][k + 4]), __float_as_uint(left[8][k + 4])};
        JSA_UNROLL
        for (int i = 0; i < kChunk / 2; i += 4) {
          const int column = 2 * i + lane() / 4;
          asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
              " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__float_as_uint(right(k, column))),
                "r"(__float_as_uint(right(k + 4, column))));
        }
      } else {
        // Short sums of eight terms keep the rounding error of a long row down.
        JSA_UNROLL
        for (int i = 0; i < kChunk / 2; ++i) {
          Real sum = 0;
          JSA_UNROLL
          for (int k = 0; k < 8; ++k) {
            sum += left[8 * half_of(i)][first + k] * right(first + k, fragment_column(i));
          }
          sums[i] += sum;
        }
      }
    }
  }

  alignas(16) SharedRow left_[kWarps][16];
  alignas(16) SharedRow right_[kChunk];
};

}  // namespace jsa::cuda::general
