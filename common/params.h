// What a handler hands to a launcher: plain structs, free of XLA, usable on host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JSA_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for one instruction set is linked into another's code.
#define JSA_INLINE inline __attribute__((always_inline))
#endif

// Keeps a short loop rolled, where its code would be repeated many times over.
#ifdef __CUDA_ARCH__
#define JSA_LOOP _Pragma("unroll 1")
#else
#define JSA_LOOP
#endif

namespace jsa {

constexpr int kTile = 128;
constexpr int kWordsPerRow = kTile / 32;

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The axis whose tokens a worker owns while it streams those of the other.
enum class Axis { kQuery, kKey };

template <typename T>
JSA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JSA_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JSA_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// Divides numbers from 0 to 2^31 - 1 by a multiplication: a GPU has no division instruction.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value), shift_(0) {
    while (int64_t{1} << shift_ < value) ++shift_;
    factor_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  JSA_INLINE int value() const { return value_; }

  JSA_INLINE friend int operator/(int n, const Divisor& d) {
    const uint32_t high = uint64_t{static_cast<uint32_t>(n)} * d.factor_ >> 32;
    return (high + n) >> d.shift_;
  }

  JSA_INLINE friend int operator%(int n, const Divisor& d) { return n - n / d * d.value_; }

 private:
  int value_, shift_;
  uint32_t factor_;
};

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

// Row-major [batch, tokens, heads, width].
struct Tensor {
  void* data;
  Broadcast batch;
  int tokens, heads, width;

  JSA_INLINE int64_t token_stride() const { return int64_t{heads} * width; }

  // Results have the whole batch.
  template <typename T>
  JSA_INLINE T* result_row(int batch_index, int token, int head) const {
    const int64_t token_index = int64_t{batch_index} * tokens + token;
    return static_cast<T*>(data) + (token_index * heads + head) * width;
  }

  template <typename T>
  JSA_INLINE const T* row(int batch_index, int token, int head) const {
    return result_row<T>(batch(batch_index), token, head);
  }
};

// A plan's leading axes.
struct Matrices {
  Broadcast batch;
  int heads;
  Divisor group;  // the query heads that share a matrix

  JSA_INLINE int64_t matrix(int batch_index, int query_head) const {
    return int64_t{batch(batch_index)} * heads + query_head / group;
  }
};

struct Run {
  int32_t first, count, slot;  // a negative slot keeps every pair
};

// One direction of a plan; jax_sparse_attn/_plans/tiles.py describes the arrays.
struct TileLists : Matrices {
  const int32_t* order;
  const int32_t* offsets;
  const Run* runs;
  const uint32_t* bits;
  int num_lines, num_runs, num_slots;
};

// The same for a plan by rows; see jax_sparse_attn/_plans/rows.py. An entry is a block of
// 2^own_shift by 2^other_shift pairs, and a line here is a line of blocks.
struct RowLists : Matrices {
  const int32_t* offsets;
  const int32_t* indices;
  const int32_t* places;  // null if the entries are in the order of the value layout
  const int32_t* slots;   // null if every block keeps all of its pairs
  const uint32_t* bits;
  int num_lines, num_entries, num_slots;
  int own_tokens, other_tokens, own_shift, other_shift;
  Axis own;

  JSA_INLINE int block_shift() const { return own_shift + other_shift; }
  JSA_INLINE int words_per_block() const { return ceil_div(1 << block_shift(), 32); }
  JSA_INLINE int padded_tokens() const { return num_lines << own_shift; }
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

  // For a table of one number for each pair, in which an axis of size 1 broadcasts.
  JSA_INLINE int64_t index(int query, int key) const {
    return int64_t{lesser(query, rows - 1)} * columns + lesser(key, columns - 1);
  }

  int64_t size() const { return int64_t{batch.count} * heads * rows * columns; }
};

// One bit for each block of 2^row_shift owned by 2^column_shift streamed tokens, 32 to a column.
struct BitMatrix : Table {
  int row_shift, column_shift;
};

// Keywords that drop pairs from the plan at run time; see cuts.h. Arrays by token are padded to
// whole tiles.
struct Cuts {
  static constexpr int kMaxMatrices = 4;

  struct Side {
    BitMatrix matrices[kMaxMatrices];
    Table codes;  // a TileCode for each line and tile
  };

  bool is_causal;
  bool has_key_mask;  // as the first matrix: what the keys that it drops hold must reach nothing
  int num_matrices;
  Table ranges;  // two rows: each query's first key, and the one after its last
  Table query_ids, key_ids;
  Side by_query, by_key;
  const uint32_t* quarter_bits;  // the bit masks of the tile codes below kWhole

  JSA_INLINE const Side& side(Axis own) const { return own == Axis::kQuery ? by_query : by_key; }
  JSA_INLINE bool any_arrays() const { return num_matrices || ranges || query_ids; }
};

// Keywords that change scores or weights; see scores.h. Floats are float32, or float64 for float64.
struct Scores {
  Table scale;    // in place of Problem::scale
  Table offsets;  // the first query's position
  Table slopes, sinks, bias, sparse_bias;
  bool bias_is_bfloat16;
  double softcap;  // or 0

  // For tiles: each block's entry in the value layout, or -1.
  Table entries;
  int query_shift, key_shift;

  // A weight survives dropout if its two draws' product, in 32 bits, is at least the threshold.
  Table query_draws, key_draws;
  uint32_t threshold;
  double boost;  // 1 / (1 - rate)

  JSA_INLINE bool any_biases() const { return bias || sparse_bias; }
  JSA_INLINE bool changes_logits() const { return softcap != 0 || slopes || any_biases(); }
  JSA_INLINE bool any_options() const { return scale || query_draws || changes_logits(); }
};

// What every kernel is told, whichever engine it belongs to.
struct Problem {
  DType dtype;
  int batch;
  Tensor query, key, value, out, lse;
  Divisor group;  // the query heads that share a key head
  Cuts cuts;
  Scores scores;
  double scale;  // positive
  bool allow_tf32, reproducible;
  // A power of two. The last batch axis has this size, and each part takes a share of the tiles.
  int parts;

  JSA_INLINE int key_head(int query_head) const { return query_head / group; }
};

struct Gradients {
  Tensor d_out, d_lse, d_query, d_key, d_value;
  // Sums, for those that are wanted. The slopes' is for each query.
  Table d_bias, d_sparse_bias, d_slopes;

  JSA_INLINE bool any_of_scores() const { return d_bias || d_sparse_bias || d_slopes; }
};

struct AttentionParams : Problem {
  TileLists by_query;
};

// d_key and d_value may have more heads than key: each then sums a part of its group.
struct BackwardParams : AttentionParams, Gradients {
  TileLists by_key;
};

// Forward mode. out and lse are operands, and so are the tangents of query, key and value.
struct TangentParams : AttentionParams {
  Tensor d_query, d_key, d_value, d_out, d_lse;
};

// For the gathering kernels, and optional: the lines, longest first, and how many are far longer
// than the rest.
struct LineOrder {
  Table lines;
  int heavy;
};

struct RowParams : Problem {
  RowLists by_query;
  LineOrder query_order;
};

struct RowBackwardParams : RowParams, Gradients {
  RowLists by_key;
  LineOrder key_order;
  Tensor totals;  // lse, and dot(d_out, out) - d_lse: the pass by query leaves them for the other
};

enum class StepKind { kSddmm, kSpmm, kSoftmax, kSoftmaxTangent };

// One of the three steps. Dense operands have one head; values are [batch, entries, 1, block].
struct StepParams {
  DType dtype;
  int batch;
  RowLists lists;
  // sddmm: a, b. spmm: values, b. softmax: values, twice. Its tangent: weights, a direction.
  Tensor first, second, result;
  double scale;
};

// Makes the lists by key from `lists`. The results have the same matrices.
struct TransposeParams {
  RowLists lists;
  int64_t matrices;
  int num_lines;
  int32_t *offsets, *indices, *places;
};

}  // namespace jsa
