// Moves one head's tile between a tensor and scratch memory, in the type that it is computed in.
// Even float32 is copied: the rows of a head lie so far apart that they evict each other.
#pragma once

#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace jsa::cpu::JSA_ISA {

// Hands out scratch memory. With none to hand out, it only measures.
class Arena {
 public:
  explicit Arena(void* start = nullptr) : start_(static_cast<char*>(start)) {}

  template <typename Real>
  Real* take(int64_t count) {
    Real* const piece = start_ ? reinterpret_cast<Real*>(start_ + used_) : nullptr;
    used_ += ceil_div<size_t>(count * sizeof(Real), kScratchAlignment) * kScratchAlignment;
    return piece;
  }

  size_t used() const { return used_; }

 private:
  char* start_;
  size_t used_ = 0;
};

struct TileOrigin {
  int batch, token, head;

  int rows_in(const Tensor& tensor) const { return lesser(kTile, tensor.tokens - token); }
};

// Row-major, for the tokens that are streamed.
template <typename T>
class RowTile {
  using Real = typename T::Real;

 public:
  // The odd pitch spreads a column over the cache's sets.
  RowTile(Arena& arena, int width) : pitch_(width + 16), data_(arena.take<Real>(kTile * pitch_)) {}

  void load(const Tensor& tensor, TileOrigin origin) {
    const T* source = tensor.row<T>(origin.batch, origin.token, origin.head);
    const int rows = origin.rows_in(tensor), width = tensor.width;
    for (int row = 0; row < rows; ++row, source += tensor.token_stride()) {
      prefetch_row(source + kRowsAhead * tensor.token_stride(), width);
      Real* __restrict target = data_ + row * pitch_;
      for (int column = 0; column < width; ++column) target[column] = source[column].widen();
    }
  }

  // A weight of zero does not stop a NaN inside a product.
  void clear_excluded(const uint32_t* key_mask, int first_key) {
    for (int row = 0; key_mask && row < kTile; ++row) {
      if (is_excluded(key_mask, first_key + row))
        std::memset(data_ + row * pitch_, 0, pitch_ * sizeof(Real));
    }
  }

  Strided<const Real> rows(int first) const { return {data_ + first * pitch_, pitch_, 1}; }
  Strided<const Real> transposed(int first) const { return {data_ + first * pitch_, 1, pitch_}; }

  // The hardware does not follow a stride that leaves the page.
  static constexpr int kRowsAhead = 8;
  static void prefetch_row(const T* row, int width) {
    for (int column = 0; column < width; column += 64 / sizeof(T)) __builtin_prefetch(row + column);
  }

 private:
  int pitch_;
  Real* data_;
};

// [panel, column, lane], for the tokens that are owned.
template <typename T>
class PanelTile {
  using Real = typename T::Real;
  static constexpr int kWidth = kPanel<Real>;

 public:
  PanelTile(Arena& arena, int width) : width_(width), data_(arena.take<Real>(kTile * width)) {}

  void clear() { std::memset(data_, 0, kTile * width_ * sizeof(Real)); }

  // Lanes past the tensor's end are zero.
  void load(const Tensor& tensor, TileOrigin origin) {
    const int rows = origin.rows_in(tensor);
    if (rows < kTile) clear();
    const T* source = tensor.row<T>(origin.batch, origin.token, origin.head);
    for (int row = 0; row < rows; ++row, source += tensor.token_stride()) {
      RowTile<T>::prefetch_row(source + RowTile<T>::kRowsAhead * tensor.token_stride(), width_);
      Real* __restrict target = lane(row);
      for (int column = 0; column < width_; ++column)
        target[column * kWidth] = source[column].widen();
    }
  }

  // Multiplies each token's row by `factor(row)` on the way.
  template <typename Factor>
  void store(const Tensor& tensor, TileOrigin origin, Factor factor) const {
    for (int row = 0; row < origin.rows_in(tensor); ++row) {
      T* __restrict target = tensor.result_row<T>(origin.batch, origin.token + row, origin.head);
      const Real* source = lane(row);
      const Real scale = factor(row);
      for (int column = 0; column < width_; ++column) {
        target[column] = T::round(source[column * kWidth] * scale);
      }
    }
  }

  Real* panel(int first_row) const { return data_ + first_row * width_; }

 private:
  Real* lane(int row) const { return panel(row / kWidth * kWidth) + row % kWidth; }

  int width_;
  Real* data_;
};

}  // namespace jsa::cpu::JSA_ISA
