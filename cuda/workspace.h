// What launchers and kernels both know about a call, beside its parameters.
#pragma once

#include "common/params.h"

namespace jsa::cuda {

// Scratch memory, in the order that route.py sizes it. The arrays exist in the backward pass only,
// and are [batch, heads, places of queries rounded up to whole tiles].
struct Workspace {
  static constexpr int64_t kCounterBytes = 256;
  static constexpr int kNumbersPerQuery = 5;

  int* counter;      // work items handed out so far; for gathered blocks, whether any row is large
  void* shift;       // see Base::shift; +inf where there is no query
  void* delta;       // dot(d_out, out) - d_lse
  void* statistics;  // row_max and log_sum for large rows, and zeros for the others
  bool* any_large;   // for each 32 queries
  float* d_query;    // Hopper's running sums: blocks of 16 queries, in accumulator order
};

// Up to here, float32 holds an lse far more exactly than 16 bits hold a weight.
constexpr float kLargeLogitIn16Bits = 256;

JSA_INLINE int64_t padded_queries(const AttentionParams& p) {
  return int64_t{p.by_query.num_lines} * kTile;
}

// Where a query's entry is in the workspace's per-query arrays.
JSA_INLINE int64_t workspace_row(const AttentionParams& p, int batch, int head, int query) {
  return (int64_t{batch} * p.query.heads + head) * padded_queries(p) + query;
}

namespace gathered {

enum class Pass { kForward, kByQuery, kByKey };

// The query heads that share both a list and their keys.
JSA_INLINE int heads_together(const RowParams& p) {
  return gcd(p.group.value(), p.by_query.group.value());
}

// One key would fill one row of a product, so the row kernels make the gradients of single keys.
JSA_INLINE bool keys_run_on_rows(const RowBackwardParams& p) { return p.by_key.own_shift == 0; }

}  // namespace gathered
}  // namespace jsa::cuda
