// What a handler hands to a launcher: plain structs, free of XLA, usable on host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JSA_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for one instruction set is linked into another's code.
#define JSA_INLINE inline __attribute__((always_inline))
#endif

namespace jsa {

constexpr int kTile = 128;
constexpr int kWordsPerRow = kTile / 32;

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64 };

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

// Maps an index of the flattened batch to the index in an operand that lacks some batch axes.
struct Broadcast {
  static constexpr int kMaxSpans = 4;

  // A span is a stretch of adjacent axes that the operand has in full; the innermost is first.
  struct Span {
    int divisor, size;
  } spans[kMaxSpans];
  int num_spans;
  int count;  // the operand's own batch size
  bool identity;

  JSA_INLINE int operator()(int batch) const {
    if (identity) return batch;
    int index = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = num_spans - 1; i >= 0; --i) {
      index = index * spans[i].size + batch / spans[i].divisor % spans[i].size;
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

struct Run {
  int32_t first, count, slot;  // a negative slot keeps every pair
};

// One direction of a plan; jax_sparse_attn/_plans/tiles.py describes the arrays.
struct TileLists {
  const int32_t* order;
  const int32_t* offsets;
  const Run* runs;
  const uint32_t* bits;
  Broadcast batch;
  int heads, num_lines, num_runs, num_slots;
};

// The same for a plan by rows; see jax_sparse_attn/_plans/rows.py.
struct RowLists {
  const int32_t* offsets;
  const int32_t* indices;
  Broadcast batch;
  int heads, num_lines, num_entries;
};

// Keywords that drop pairs from the plan at run time. TileWalk and RowWalk apply them.
struct Cuts {
  bool is_causal;
  const uint32_t* key_bits;  // [batch, key tiles, kWordsPerRow], or null
  Broadcast key_bits_batch;
};

// What every kernel is told, whichever engine it belongs to.
struct Problem {
  DType dtype;
  int batch;
  Tensor query, key, value, out, lse;
  Cuts cuts;
  double scale;  // positive
  bool allow_tf32;

  JSA_INLINE int key_head(int query_head) const { return query_head / (query.heads / key.heads); }
};

struct Gradients {
  Tensor d_out, d_lse, d_query, d_key, d_value;
};

struct AttentionParams : Problem {
  TileLists by_query;
};

// d_key and d_value may have more heads than key: each then sums a part of its group.
struct BackwardParams : AttentionParams, Gradients {
  TileLists by_key;
};

struct RowParams : Problem {
  RowLists by_query;
};

struct RowBackwardParams : RowParams, Gradients {
  RowLists by_key;
  Tensor delta;  // dot(d_out, out) - d_lse: the pass by query leaves it for the pass by key
};

// Which of a plan's matrices a head uses.
template <typename Lists>
JSA_INLINE int64_t matrix_index(const Problem& p, const Lists& lists, int batch, int query_head) {
  return int64_t{lists.batch(batch)} * lists.heads + query_head / (p.query.heads / lists.heads);
}

}  // namespace jsa
