// Reads and writes a tensor's rows straight from registers, in any dtype.
#pragma once

#include "common/masking.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda::general {

template <typename T>
JSA_DEVICE Vector<RealOf<T>, 4> load_four(const T* source) {
  const auto stored = *reinterpret_cast<const Vector<T, 4>*>(source);
  Vector<RealOf<T>, 4> wide;
  JSA_UNROLL
  for (int e = 0; e < 4; ++e) wide.value[e] = RealOf<T>(stored.value[e]);
  return wide;
}

// Rows of one head, from `first_place` on.
struct Rows {
  const Tensor& tensor;
  int batch, first_place, head;
  const uint32_t* key_mask = nullptr;  // the rows that it excludes have no token

  JSA_DEVICE int width() const { return tensor.width; }

  // The tokens of the rows `row_of(i)`, or -1. Their loads all start before the first is needed.
  template <int kCount, typename RowOf>
  JSA_DEVICE void find(int (&tokens)[kCount], RowOf row_of) const {
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) tokens[i] = first_place + row_of(i);
    if (tensor.addresses) {
      const int32_t* const table = tensor.addresses + batch * tensor.address_stride;
      JSA_UNROLL
      for (int& x : tokens) x = x < tensor.num_addresses ? __ldg(table + x) : -1;
    }
    if (key_mask) {
      JSA_UNROLL
      for (int i = 0; i < kCount; ++i) tokens[i] |= -is_excluded(key_mask, first_place + row_of(i));
    }
    JSA_UNROLL
    for (int& x : tokens) x = tensor.checked(x);
  }

  // Four columns of rows that are kApart. Those with no token, or past the width, are left alone.
  template <typename T, int kApart, int kCount>
  JSA_DEVICE void read(Vector<RealOf<T>, 4> (&wide)[kCount], int first_row, int column) const {
    const T* const start = tensor.row<T>(batch, 0, head) + column;
    int tokens[kCount];
    find(tokens, [&](int i) { return first_row + kApart * i; });
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (tokens[i] >= 0 && column < width())
        wide[i] = load_four(start + tokens[i] * tensor.token_stride());
    }
  }

  // Where a row of a result starts, or -1.
  JSA_DEVICE int64_t result_index(int row) const {
    const int own = tensor.address(batch, first_place + row);
    return own < 0 ? -1 : tensor.row_index(batch, own, head);
  }
};

// Which of a result's columns each entry of a fragment holds. A *run* is kRun adjacent columns,
// whose entries are kStride apart.
struct ColumnsInOrder {
  static constexpr int kRun = 2, kStride = 1;

  JSA_DEVICE static int column(int entry) { return fragment_column(entry); }
};

// Stores a fragment, times `scale`, to `rows`. If the result accumulates, what it held is scaled by
// `earlier_factor` and added: see RowTotals.
template <typename T, typename Columns, int kSize, typename AnyRows>
JSA_DEVICE void store_rows(const RealOf<T> (&sums)[kSize], const RealOf<T> (&scale)[2],
                           const AnyRows& rows, int first_column, RealOf<T> earlier_factor = 1) {
  using Real = RealOf<T>;
  const Tensor& target = rows.tensor;
  if constexpr (std::is_same_v<T, __half>) {
    if (target.is_wide)
      return store_rows<Real, Columns>(sums, scale, rows, first_column, earlier_factor);
  }
  JSA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Real row_factor = __shfl_sync(kAllLanes, earlier_factor, half, /*width=*/4);
    const int64_t start = rows.result_index(fragment_row(half));
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const int column = first_column + Columns::column(i);
      const bool starts_run = half_of(i) == half && i / Columns::kStride % Columns::kRun == 0;
      if (!starts_run || start < 0 || column >= target.width) continue;
      using Run = Vector<T, Columns::kRun>;
      Run* const place = reinterpret_cast<Run*>(static_cast<T*>(target.data) + start + column);
      Run run;
      if (target.accumulates) run = *place;
      JSA_UNROLL
      for (int e = 0; e < Columns::kRun; ++e) {
        const Real earlier = target.accumulates ? row_factor * Real(run.value[e]) : 0;
        run.value[e] = T(sums[i + Columns::kStride * e] * scale[half] + earlier);
      }
      *place = run;
    }
  }
}

}  // namespace jsa::cuda::general
