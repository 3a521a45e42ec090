// Moves one head's tile between a tensor and scratch memory, in the type that it is computed in.
// Even float32 is copied: the rows of a head lie so far apart that they evict each other.
#pragma once

#include "cpu/arena.h"
#include "cpu/elements.h"
#include "cpu/panel.h"

namespace jsa::cpu::JSA_ISA {

struct TileOrigin {
  int batch, place, head;

  int rows_in(const Tensor& tensor) const { return lesser(kTile, tensor.places() - place); }
  int token(const Tensor& tensor, int row) const { return tensor.address(batch, place + row); }
};

// A head's rows lie far apart, and hardware prefetchers stop at the end of a page.
template <typename T>
JSA_INLINE void prefetch_row(const T* row, int width) {
  for (int column = 0; column < width; column += 64 / sizeof(T)) __builtin_prefetch(row + column);
}

// Calls `visit(row, its elements)` for `rows` places, with null for one that has no token.
template <typename Real, typename Visit>
JSA_INLINE void for_each_row(DType dtype, const Tensor& tensor, TileOrigin origin, int rows,
                             Visit visit) {
  constexpr int kRowsAhead = 8;
  with_element<Real>(dtype, [&](auto element) {
    const auto* const start = tensor.row<decltype(element)>(origin.batch, 0, origin.head);
    for (int row = 0; row < rows; ++row) {
      const int token = origin.token(tensor, row);
      const int ahead = greater(origin.token(tensor, row + kRowsAhead), 0);
      prefetch_row(start + ahead * tensor.token_stride(), tensor.width);
      visit(row, token < 0 ? nullptr : start + token * tensor.token_stride());
    }
  });
}

// Stores a row whose sums lie `stride` apart. A result that accumulates adds them to
// `earlier_factor` times what it held.
template <typename Real>
void store_row(DType dtype, const Tensor& tensor, int batch, int token, int head, const Real* sums,
               int stride, Real factor, Real earlier_factor = 1) {
  with_element<Real>(dtype, [&](auto element) {
    using T = decltype(element);
    T* __restrict target = tensor.result_row<T>(batch, token, head);
    const int width = tensor.width;
    if (tensor.accumulates) {
      for (int i = 0; i < width; ++i)
        target[i] = T::round(sums[i * stride] * factor + target[i].widen() * earlier_factor);
    } else {
      for (int i = 0; i < width; ++i) target[i] = T::round(sums[i * stride] * factor);
    }
  });
}

// Row-major, for the tokens that are streamed.
template <typename Real>
class RowTile {
 public:
  // The odd pitch spreads a column over the cache's sets.
  RowTile(Arena& arena, DType dtype, int width)
      : dtype_(dtype), pitch_(width + 16), data_(arena.take<Real>(kTile * pitch_)) {}

  JSA_ONE_COPY void load(const Tensor& tensor, TileOrigin origin) {
    const int width = tensor.width;
    for_each_row<Real>(dtype_, tensor, origin, origin.rows_in(tensor),
                       [&](int row, const auto* source) {
                         Real* __restrict target = data_ + row * pitch_;
                         if (!source) return void(std::memset(target, 0, width * sizeof(Real)));
                         for (int column = 0; column < width; ++column)
                           target[column] = source[column].widen();
                       });
  }

  // Zeroes the rows that key_mask drops, since a weight of zero does not stop a NaN in a product.
  void clear_excluded(const uint32_t* key_mask, int first_key) {
    for (int row = 0; key_mask && row < kTile; ++row) {
      if (is_excluded(key_mask, first_key + row))
        std::memset(data_ + row * pitch_, 0, pitch_ * sizeof(Real));
    }
  }

  Strided<const Real> rows(int first) const { return {data_ + first * pitch_, pitch_, 1}; }
  Strided<const Real> transposed(int first) const { return {data_ + first * pitch_, 1, pitch_}; }

 private:
  DType dtype_;
  int pitch_;
  Real* data_;
};

// [panel, column, lane], for the tokens that are owned.
template <typename Real>
class PanelTile {
  static constexpr int kWidth = kPanel<Real>;

 public:
  PanelTile(Arena& arena, DType dtype, int width)
      : dtype_(dtype), width_(width), data_(arena.take<Real>(kTile * width)) {}

  void clear() { std::memset(data_, 0, kTile * width_ * sizeof(Real)); }

  // Lanes with no token are zero.
  JSA_ONE_COPY void load(const Tensor& tensor, TileOrigin origin) {
    const int rows = origin.rows_in(tensor);
    if (rows < kTile || tensor.addresses) clear();
    for_each_row<Real>(dtype_, tensor, origin, rows, [&](int row, const auto* source) {
      Real* __restrict target = lane(row);
      for (int column = 0; source && column < width_; ++column)
        target[column * kWidth] = source[column].widen();
    });
  }

  void store(const Tensor& tensor, TileOrigin origin, int row, Real factor,
             Real earlier_factor = 1) const {
    if (const int token = origin.token(tensor, row); token >= 0)
      store_row(dtype_, tensor, origin.batch, token, origin.head, lane(row), kWidth, factor,
                earlier_factor);
  }

  void store(const Tensor& tensor, TileOrigin origin, Real factor) const {
    for (int row = 0; row < origin.rows_in(tensor); ++row) store(tensor, origin, row, factor);
  }

  Real* panel(int first_row) const { return data_ + first_row * width_; }

 private:
  Real* lane(int row) const { return panel(row / kWidth * kWidth) + row % kWidth; }

  DType dtype_;
  int width_;
  Real* data_;
};

}  // namespace jsa::cpu::JSA_ISA
