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
  void* statistics;  // row_max and log_sum if |row_max| is large (see Base), or zeros
  bool* any_large;   // whether any of 32 queries is a large row
  float* d_query;    // Hopper's running sums: blocks of 16 queries, in accumulator order
};

// Room for the partial sums of long block rows. A matrix's pairs are split into `chunks` + 1 equal
// ranges: see device/chunks.cuh.
struct Scratch {
  void* data;
  int64_t bytes;
  int chunks;
};

// Up to this size of logit, float32 holds an lse far more exactly than 16 bits hold a weight.
constexpr float kLargeLogitIn16Bits = 256;

JSA_INLINE int64_t padded_queries(const AttentionParams& p) {
  return int64_t{p.by_query.num_block_rows} * kTile;
}

// Where a query's entry is in the workspace's per-query arrays.
JSA_INLINE int64_t workspace_row(const AttentionParams& p, int batch, int head, int query) {
  return (int64_t{batch} * p.query.heads + head) * padded_queries(p) + query;
}

namespace gathered {

// kScatter runs by query, and also adds to the gradients of keys and values with atomics.
enum class Pass { kForward, kByQuery, kByKey, kScatter };

JSA_INLINE constexpr Axis axis_of(Pass pass) {
  return pass == Pass::kByKey ? Axis::kKey : Axis::kQuery;
}

// How many query heads share both a list and a key head, and so can be packed as in GQA.
JSA_INLINE int heads_together(const RowParams& p) {
  return gcd(p.group.value(), p.by_query.group.value());
}

// The float32 sums of kScatter. For each key and head, a row has the key's gradient and then the
// value's, or with value_is_key their sum. Each 16 columns are in the accumulators' order, so that
// a lane adds four at once.
class KeySums {
 public:
  static constexpr int kGroup = 32;  // columns

  JSA_INLINE explicit KeySums(const RowBackwardParams& p) : p_(p) {}

  JSA_INLINE int value_start() const { return p_.value_is_key ? 0 : padded(p_.key.width); }
  JSA_INLINE int width() const {
    return greater(padded(p_.key.width), value_start() + padded(p_.value.width));
  }
  JSA_INLINE int64_t rows() const { return int64_t{p_.batch} * p_.key.tokens * p_.key.heads; }
  JSA_INLINE float* row(int batch, int token, int head) const {
    return p_.key_sums + ((int64_t{batch} * p_.key.tokens + token) * p_.key.heads + head) * width();
  }

 private:
  JSA_INLINE static int padded(int columns) { return ceil_div(columns, kGroup) * kGroup; }

  const RowBackwardParams& p_;
};

}  // namespace gathered
}  // namespace jsa::cuda
