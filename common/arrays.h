// Views of operands and plans, and how they are indexed.
#pragma once

#include "common/arithmetic.h"

namespace jsa {

constexpr int kTile = 128;
constexpr int kWordsPerRow = kTile / 32;

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// A worker keeps a few tokens of one axis ("owned"), and loops over the other's ("streamed").
enum class Axis { kQuery, kKey };

JSA_INLINE constexpr Axis opposite(Axis axis) {
  return axis == Axis::kQuery ? Axis::kKey : Axis::kQuery;
}

// Maps an index of the flattened batch to the index in an operand that lacks some batch axes.
struct Broadcast {
  static constexpr int kMaxSpans = 4;

  // A span is a stretch of adjacent axes that the operand has; the innermost is first.
  struct Span {
    Divisor stride, size;
  } spans[kMaxSpans];
  int num_spans;
  int count;  // the operand's own batch size
  bool identity;

  JSA_INLINE int operator()(int batch) const {
    if (identity) return batch;
    int index = 0;
    JSA_LOOP
    for (int i = num_spans - 1; i >= 0; --i) {
      index = index * spans[i].size.value() + batch / spans[i].stride % spans[i].size;
    }
    return index;
  }
};

// Says that each group of `rows * columns` places holds a row-major grid of evenly spaced tokens,
// which TMA can load at once. A group may lack rows at one end, and columns at one end.
struct Box {
  int32_t rows, columns;
  int32_t row_stride, column_stride;  // in tokens

  JSA_INLINE int places() const { return rows * columns; }
};

// Row-major [batch, tokens, heads, pitch], of which the first `width` columns are used.
struct Tensor {
  void* data;
  Broadcast batch;
  int tokens, heads, width;
  int pitch = width;

  // A tile plan indexes "places", which may be the tokens in another order. If so, this table has
  // the token at each place.
  const int32_t* addresses = nullptr;
  int num_addresses = 0;
  int64_t address_stride = 0;  // between examples
  Box box = {};                // with no rows if the addresses follow no such rule
  // For a result: it holds an earlier call's result, into which the kernel merges its own.
  bool accumulates = false;
  // For a result that XLA sums further: it is float32, as float16 might overflow before the sum.
  bool is_wide = false;

  JSA_INLINE int places() const { return addresses ? num_addresses : tokens; }

  // The token at a place, or -1 if it has none: such a place reads as zeros and stores nothing.
  JSA_INLINE int address(int batch_index, int place) const {
    return checked(unchecked_address(batch_index, place));
  }

  JSA_INLINE int unchecked_address(int batch_index, int place) const {
    if (!addresses) return place;
    return place < num_addresses ? addresses[batch_index * address_stride + place] : -1;
  }

  JSA_INLINE int checked(int token) const {
    return static_cast<unsigned>(token) < static_cast<unsigned>(tokens) ? token : -1;
  }

  JSA_INLINE int64_t token_stride() const { return int64_t{heads} * pitch; }

  JSA_INLINE Tensor with_width(int columns) const {
    Tensor other = *this;
    other.width = other.pitch = columns;
    return other;
  }

  // The offset of a row's first element. `batch_index` is in this tensor's own batch.
  JSA_INLINE int64_t row_index(int batch_index, int token, int head) const {
    const int64_t token_index = int64_t{batch_index} * tokens + token;
    return (token_index * heads + head) * pitch;
  }

  // A result never broadcasts, so its batch index needs no mapping.
  template <typename T>
  JSA_INLINE T* result_row(int batch_index, int token, int head) const {
    return static_cast<T*>(data) + row_index(batch_index, token, head);
  }

  template <typename T>
  JSA_INLINE const T* row(int batch_index, int token, int head) const {
    return result_row<T>(batch(batch_index), token, head);
  }
};

// The batch and head axes of a plan or table, which has one matrix for each index of them.
struct Matrices {
  Broadcast batch;
  int heads;
  Divisor group;  // the query heads that share a matrix

  JSA_INLINE int64_t matrix(int batch_index, int query_head) const {
    return int64_t{batch(batch_index)} * heads + query_head / group;
  }
};

// An optional operand, row-major [batch, heads, rows, columns].
struct Table : Matrices {
  void* data;
  int rows, columns;

  JSA_INLINE explicit operator bool() const { return data; }

  template <typename T>
  JSA_INLINE T* of(int batch_index, int query_head = 0) const {
    return static_cast<T*>(data) + matrix(batch_index, query_head) * rows * columns;
  }

  // An index out of range, even a negative one, is clamped to the last row or column.
  JSA_INLINE unsigned row(int index) const { return lesser<unsigned>(index, rows - 1); }
  JSA_INLINE unsigned column(int index) const { return lesser<unsigned>(index, columns - 1); }
  JSA_INLINE int64_t index(int i, int j) const { return int64_t{row(i)} * columns + column(j); }

  int64_t size() const { return int64_t{batch.count} * heads * rows * columns; }
};

// Consecutive tiles of a block row that have the same bit mask.
struct alignas(16) Run {
  int32_t first, count;
  int32_t slot;    // the bit mask's row in TileLists::bits; negative if every pair is kept
  int32_t number;  // how many tiles the matrix lists before this run
};

// A tile plan, by query or by key; jax_sparse_attn/_plans/tiles.py describes the arrays.
struct TileLists : Matrices {
  const int32_t* order;
  const int32_t* offsets;
  const Run* runs;
  Table bits;  // a row for each slot
  int num_block_rows, num_runs;
};

// A row plan, by query or by key, in BSR form; see jax_sparse_attn/_plans/rows.py. An entry is a
// block of 2^own_shift by 2^other_shift pairs.
struct RowLists : Matrices {
  const int32_t* offsets;
  const int32_t* indices;
  const int32_t* places;  // null if the entries are in the order of the value layout
  const int32_t* slots;   // null if every block keeps all of its pairs
  const uint32_t* bits;
  int num_block_rows, num_entries, num_slots;
  int own_tokens, other_tokens, own_shift, other_shift;
  Axis own;

  JSA_INLINE int block_shift() const { return own_shift + other_shift; }
  JSA_INLINE bool are_single_pairs() const { return block_shift() == 0 && !slots; }
  // Whether a block is at least eight keys wide, so that eight values can move as one vector.
  JSA_INLINE bool have_runs() const { return (own == Axis::kQuery ? other_shift : own_shift) >= 3; }
  JSA_INLINE int words_per_block() const { return ceil_div(1 << block_shift(), 32); }
  JSA_INLINE int padded_tokens() const { return num_block_rows << own_shift; }
};

// One bit for each block of 2^row_shift owned by 2^column_shift streamed tokens. A column of the
// table is a word of 32 such bits.
struct BitMatrix : Table {
  int row_shift, column_shift;
};

}  // namespace jsa
