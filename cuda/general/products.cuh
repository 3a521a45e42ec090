// Products for any dtype, head size and GPU. Operands pass through shared memory in square chunks,
// so the head size is a run-time value. A block holds two chunks' worth of a result's columns;
// wider results take more blocks, each of which forms the scores again.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/general/rows.cuh"

namespace jsa::cuda::general {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kOwnRows = 16 * kWarps;

// kTf32 rounds the factors to 10 bits for the tensor cores; otherwise all is done in Real. The
// operands are Rows, or anything else that can `read` and has a `width`.
template <typename T_, bool kTf32>
class Products {
 public:
  using T = T_;
  using Real = RealOf<T>;
  static constexpr int kChunk = sizeof(Real) == 8 ? 32 : 64;
  static constexpr int kResultColumns = 2 * kChunk;
  using Fragment = Real[kChunk / 2];
  using Result = Real[kResultColumns / 2];

  // The whole block must call `a_bt` and `add_a_b` together, but only `active` warps compute.

  // result = own @ streamed.T, or with kAdds, +=. `own` is this warp's 16 rows.
  template <bool kAdds = false, typename Own = Rows, typename Streamed = Rows>
  JSA_DEVICE void a_bt(Fragment& result, const Own& own, const Streamed& streamed, bool active) {
    if (!kAdds) clear(result);
    for (int column = 0; column < own.width(); column += kChunk) {
      __syncthreads();
      if (active) copy<16, 32>(left_[warp()], own, column, lane());
      copy<kChunk, kThreads>(right_, streamed, column, threadIdx.x);
      __syncthreads();
      if (active) multiply_add<true>(result, lesser(kChunk, own.width() - column));
    }
  }

  // sums += a @ streamed[:, first_column : first_column + kResultColumns]
  template <typename Streamed>
  JSA_DEVICE void add_a_b(Result& sums, const Fragment& a, const Streamed& streamed,
                          int first_column, bool active) {
    __syncwarp();
    JSA_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) {
      left_[warp()][fragment_row(half_of(i))][fragment_column(i)] = factor(a[i]);
    }
    JSA_UNROLL
    for (int column = 0; column < kResultColumns; column += kChunk) {
      if (first_column + column >= streamed.width()) break;
      __syncthreads();
      copy<kChunk, kThreads>(right_, streamed, first_column + column, threadIdx.x);
      __syncthreads();
      if (active) multiply_add<false>(sums + column / 2, kChunk);
    }
  }

 private:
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

  template <int kRows, int kCopiers, typename Source>
  JSA_DEVICE static void copy(SharedRow* target, const Source& source, int first_column,
                              int copier) {
    constexpr int kPerRow = kChunk / 4, kApart = kCopiers / kPerRow;
    const int own_row = copier / kPerRow, column = copier % kPerRow * 4;
    Vector<Real, 4> wide[kRows / kApart] = {};
    source.template read<T, kApart>(wide, own_row, first_column + column);
    JSA_UNROLL
    for (int i = 0; i < kRows / kApart; ++i) {
      JSA_UNROLL
      for (Real& x : wide[i].value) x = sizeof(T) == 2 ? x : factor(x);
      *reinterpret_cast<Vector<Real, 4>*>(&target[own_row + kApart * i][column]) = wide[i];
    }
  }

  // sums += left_ @ right_, or @ right_.T. `depth` is a multiple of 8.
  template <bool kTransposed>
  JSA_DEVICE void multiply_add(Real* sums, int depth) const {
    // The other kernels' instruction, so that logits round as theirs do.
    constexpr bool kIn16Bits = kTransposed && sizeof(T) == 2;
    const auto right = [&](int k, int column) {
      return kTransposed ? right_[column][k] : right_[k][column];
    };
    const SharedRow* const left = left_[warp()] + fragment_row(0);
    _Pragma("unroll 1")
    for (int first = 0; first < depth; first += kIn16Bits ? 16 : 8) {
      if constexpr (kIn16Bits) {
        const auto pair = [k = first + fragment_column(0)](const SharedRow& row, int ahead) {
          return pack_pair<T>(row[k + ahead], row[k + ahead + 1]);
        };
        const uint32_t a[] = {pair(left[0], 0), pair(left[8], 0), pair(left[0], 8),
                              pair(left[8], 8)};
        JSA_UNROLL
        for (int i = 0; i < kChunk / 2; i += 4) {
          const SharedRow& column = right_[2 * i + lane() / 4];
          cuda::multiply_add<T>(sums + i, a, pair(column, 0), pair(column, 8));
        }
      } else if constexpr (kTf32) {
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
