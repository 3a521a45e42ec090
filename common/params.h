// What a handler hands to a launcher: plain structs, free of XLA, usable on host and device.
#pragma once

#include "common/arrays.h"

namespace jsa {

// Keywords that drop pairs from the plan at run time; see masking.h. They are indexed by place
// (Tensor::address), and padded to whole tiles.
struct Masking {
  static constexpr int kMaxMatrices = 3;

  struct Side {
    BitMatrix matrices[kMaxMatrices];
    Table codes;    // for tiles: a TileCode for each that the plan lists
    Table indices;  // for gathered blocks: in place of the plan's; see gathered/walk.cuh
  };

  bool is_causal;   // by place
  bool by_program;  // the score program drops pairs, in the tiles and blocks marked as cut
  int num_matrices;
  Table key_mask;       // a bit for each key. What the others hold, even NaN, must reach nothing
  Table ranges;         // two rows: each query's first position, and the one after its last
  Table key_positions;  // for the ranges, if they are not the keys' places
  Table query_ids, key_ids;
  Side by_query, by_key;
  const uint32_t* quarter_bits;  // the bit masks of the tile codes below kWhole

  JSA_INLINE const Side& side(Axis own) const { return own == Axis::kQuery ? by_query : by_key; }
  JSA_INLINE bool any_arrays() const {
    return num_matrices || key_mask || ranges || query_ids || by_program;
  }
};

struct ScoreProgram;

// From products to weights. Floats are float32, or float64 for float64.
struct Scores {
  Table scale;    // in place of Problem::scale
  Table offsets;  // the first query's row in a plan by rows
  Table sinks;
  const ScoreProgram* program;  // in host memory, or null
  double boost;                 // for the weights that survive dropout: 1 / (1 - rate)
  bool keys_fall;               // a query's tiles are taken from the last to the first
};

// What an entry of a plan by rows adds to its key and to its value: a row for each place in the
// value layout. Any may be empty.
struct Edges {
  Table key, value;
  Table key_tangent, value_tangent;
  // Cleared first, and added to by key, so they have a matrix for each of the plan's and each key
  // head. They may be one buffer.
  Table d_key, d_value;
  bool gradients_are_wide;  // in the type of sums, and not of the inputs
};

// A query's softmax is saved as two numbers: a weight is exp((logit - row_max) - log_sum). Their
// sum, the lse, would round log_sum away beside large logits. row_max is a logit near the largest.
// Both are kLowest for a query that keeps nothing.
template <typename Real>
constexpr Real kLowest = sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX;

// What every kernel is told, whichever engine it belongs to.
struct Problem {
  DType dtype;
  int batch;
  Tensor query, key, value, out, log_sum, row_max;
  Divisor group;  // the query heads that share a key head
  Masking masking;
  Scores scores;
  const Edges* edges;  // in host memory
  double scale;        // positive
  bool allow_tf32, reproducible;
  bool accumulates;  // as all of its results do
  // Their gradients are added later, so a kernel may put both in the key's.
  bool value_is_key;
  // Split-K, a power of two. The last batch axis has this size, and its entries take turns at
  // tiles.
  int splits;

  JSA_INLINE int key_head(int query_head) const { return query_head / group; }
};

struct Gradients {
  Tensor d_out, d_lse, d_query, d_key, d_value;
  Divisor heads_per_d_key;  // query heads
  // The call only makes its program's sums, in the pass by query. Otherwise the pass by key does.
  bool only_measures;
};

struct AttentionParams : Problem {
  TileLists by_query;
};

// d_key and d_value may have more heads than key: each then sums a split of its group.
struct BackwardParams : AttentionParams, Gradients {
  TileLists by_key;
};

// The inputs' tangents. On the CPU, one with no data is zero.
struct Direction {
  Tensor query, key, value;
};

// Forward mode. The outputs are operands.
struct Tangents {
  Direction along;
  Tensor d_out, d_lse;  // On the CPU, both have the type of sums.
  Tensor wide_out;      // On the CPU, for 16-bit inputs: the output once more, not rounded.
};

struct TangentParams : AttentionParams, Tangents {};

// Forward mode of the backward pass, with the outputs' gradients held fixed. The results are those
// of Gradients, and `totals` stands in for the outputs and d_lse.
struct SecondOrder {
  enum Column { kRowMax, kLogSum, kDelta, kLseTangent, kDeltaTangent, kColumns };

  Direction along;
  Tensor totals;
};

struct SecondOrderParams : BackwardParams, SecondOrder {};

// For the gathering kernels, and optional: the block rows, longest first, and how many are far
// longer than the rest.
struct BlockRowOrder {
  Table block_rows;
  int heavy;
};

struct RowParams : Problem {
  RowLists by_query, by_key;  // the latter only where a kernel reads them
  bool gathers_queries;       // see cuda/gathered/entries.cuh
  BlockRowOrder query_order;
  // If positive, the forward pass only renews log_sum and row_max, where |row_max| is above this.
  float renews_above;
};

struct RowBackwardParams : RowParams, Gradients {
  BlockRowOrder key_order;
  // What the pass by query leaves for the other: row_max, log_sum, delta and a spare number.
  Tensor totals;
  bool
      keys_on_rows;  // after a gathering pass by query, which otherwise leaves them in its own form
  float* key_sums;   // see KeySums in cuda/workspace.h
};

struct RowTangentParams : RowParams, Tangents {};
struct RowSecondOrderParams : RowParams, Gradients, SecondOrder {};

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
  int num_block_rows;
  int32_t *offsets, *indices, *places;
};

}  // namespace jsa
