// Arithmetic on one head's rows where they lie, in whichever dtype they are stored.
#pragma once

#include "cpu/packing.h"

namespace jsa::cpu::JSA_ISA {

// With one copy of the dot products, every pass sums a score in the same order.
template <typename Real>
class HeadRows {
 public:
  HeadRows() = default;
  HeadRows(DType dtype, const Tensor& t, int batch, int head)
      : HeadRows(dtype, t.data, t.row_index(t.batch(batch), 0, head), t.token_stride(), t.width) {}
  HeadRows(DType dtype, const Table& t, int batch, int query_head)
      : HeadRows(dtype, t.data, t.matrix(batch, query_head) * t.rows * t.columns, t.columns,
                 t.columns) {}

  // A view in which every index gives the row at `index`.
  HeadRows only(int index) const {
    HeadRows rows = *this;
    rows.start_ += index * stride_, rows.stride_ = 0;
    return rows;
  }

  template <typename T>
  JSA_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(start_ + index * stride_);
  }

  JSA_INLINE void prefetch(int64_t index) const { prefetch_row(row<char>(index), bytes_); }

  JSA_ONE_COPY void load(Real* __restrict target, int index) const {
    with_element<Real>(dtype_, [&](auto element) {
      const auto* const source = row<decltype(element)>(index);
      for (int i = 0; i < width_; ++i) target[i] = source[i].widen();
    });
  }

  JSA_ONE_COPY void store(const Real* sums, int index, Real factor) const {
    with_element<Real>(dtype_, [&, width = width_](auto element) {
      auto* __restrict const target = row<decltype(element)>(index);
      for (int i = 0; i < width; ++i) target[i] = element.round(sums[i] * factor);
    });
  }

  // results[e] += dot(own, the row at indices[e])
  JSA_ONE_COPY void add_dots(Real* __restrict results, const Real* own, const int* indices,
                             int count) const {
    with_element<Real>(dtype_, [&](auto element) {
      const auto* const wide = reinterpret_cast<const Native<Real>*>(own);
      for (int e = 0; e < count; ++e) results[e] += dot(wide, row<decltype(element)>(indices[e]));
    });
  }

  // results[e] += dot(the row of `others` at tokens[e], the row at places[e]), of one dtype.
  JSA_ONE_COPY void add_dots(Real* __restrict results, const HeadRows& others, const int* tokens,
                             const int64_t* places, int count) const {
    with_element<Real>(dtype_, [&](auto element) {
      using T = decltype(element);
      for (int e = 0; e < count; ++e)
        results[e] += dot(others.row<T>(tokens[e]), row<T>(places[e]));
    });
  }

  // sums += the weighted rows, which are added up apart to limit a long list's error.
  template <typename Index>
  JSA_ONE_COPY void add_weighted(Real* sums, const Real* weights, const Index* indices,
                                 int count) const {
    with_element<Real>(dtype_, [&](auto element) {
      add_columns<4 * kLanes<Real>, decltype(element)>(sums, weights, indices, count, 0);
    });
  }

  // The row at places[e] += factor * weights[e] * the row of `others` at tokens[e]. The targets
  // have the dtype of `others`, or Real.
  JSA_ONE_COPY void add_outer(const Real* weights, const HeadRows& others, const int* tokens,
                              const int64_t* places, int count, Real factor) const {
    with_element<Real>(others.dtype_, [&, width = width_](auto element) {
      const auto add_as = [&](auto sum) {
        for (int e = 0; e < count; ++e) {
          auto* __restrict const target = row<decltype(sum)>(places[e]);
          const auto* const source = others.row<decltype(element)>(tokens[e]);
          for (int i = 0; i < width; ++i)
            target[i] = sum.round(target[i].widen() + weights[e] * source[i].widen() * factor);
        }
      };
      dtype_ == others.dtype_ ? add_as(element) : add_as(Native<Real>{});
    });
  }

 private:
  static constexpr int kNarrowest = 16 / sizeof(Real);

  template <int kCount>
  struct Lanes {
    typedef Real Vector __attribute__((vector_size(kCount * sizeof(Real))));

    template <typename T>
    JSA_INLINE static Vector widen(const T* source) {
      Real wide[kCount];
      for (int i = 0; i < kCount; ++i) wide[i] = source[i].widen();
      Vector result;
      std::memcpy(&result, wide, sizeof(result));
      return result;
    }
  };

  HeadRows(DType dtype, void* data, int64_t first, int64_t stride, int width)
      : start_(static_cast<char*>(data) + first * element_bytes(dtype)),
        stride_(stride * element_bytes(dtype)),
        width_(width),
        bytes_(width * element_bytes(dtype)),
        dtype_(dtype) {}

  // Folds the vector of sums in halves until one is left. Each narrower vector also takes leftover
  // columns, so that no head size needs padding.
  template <int kCount = kLanes<Real>, typename A, typename B>
  JSA_INLINE Real
  dot(const A* a, const B* b, int column = 0,
      typename Lanes<kCount>::Vector sums = typename Lanes<kCount>::Vector{}) const {
    for (; column + kCount <= width_; column += kCount) {
      sums += Lanes<kCount>::widen(a + column) * Lanes<kCount>::widen(b + column);
      if constexpr (kCount < kLanes<Real>) {
        column += kCount;
        break;
      }
    }
    if constexpr (kCount > kNarrowest) {
      typename Lanes<kCount / 2>::Vector halves[2];
      std::memcpy(halves, &sums, sizeof(sums));
      return dot<kCount / 2>(a, b, column, halves[0] + halves[1]);
    } else {
      Real sum = sums[0] + sums[kCount / 2];
      if constexpr (kCount == 4) sum += sums[1] + sums[3];
      for (int i = 0; i < kCount - 1 && column + i < width_; ++i)
        sum += a[column + i].widen() * b[column + i].widen();
      return sum;
    }
  }

  // Sums kColumns columns at a time in registers, and recurses with half as many for the rest.
  template <int kColumns, typename T, typename Index>
  JSA_INLINE void add_columns(Real* sums, const Real* weights, const Index* indices, int count,
                              int column) const {
    constexpr int kCount = lesser(kColumns, kLanes<Real>);
    for (; column + kColumns <= width_; column += kColumns) {
      typename Lanes<kCount>::Vector parts[kColumns / kCount] = {};
      for (int e = 0; e < count; ++e) {
        const T* const source = row<T>(indices[e]) + column;
        JSA_UNROLL
        for (int i = 0; i < kColumns; i += kCount)
          parts[i / kCount] += weights[e] * Lanes<kCount>::widen(source + i);
      }
      JSA_UNROLL
      for (int i = 0; i < kColumns; i += kCount) {
        const auto total = parts[i / kCount] +
                           Lanes<kCount>::widen(reinterpret_cast<Native<Real>*>(sums + column + i));
        std::memcpy(sums + column + i, &total, sizeof(total));
      }
    }
    if constexpr (kColumns > 1)
      add_columns<kColumns == kNarrowest ? 1 : kColumns / 2, T>(sums, weights, indices, count,
                                                                column);
  }

  char* start_ = nullptr;
  int64_t stride_ = 0;  // in bytes
  int width_ = 0, bytes_ = 0;
  DType dtype_{};
};

}  // namespace jsa::cpu::JSA_ISA
