// The backward pass as two kernels with no atomics: one owns queries, the other keys. They differ
// only in which tensors they hold and which they stream.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/work.cuh"

namespace jsa::cuda {

// One axis's operands of S = Q K^T and of dP = dO V^T: either (Q, dO) or (K, V).
struct Factors {
  const Tensor& of_scores;
  const Tensor& of_d_weights;
  int head;
};

template <Axis kOwn>
struct BackwardSide {
  static constexpr bool kOwnsKeys = kOwn == Axis::kKey;

  JSA_INLINE static const TileLists& lists(const BackwardParams& p) {
    return kOwnsKeys ? p.by_key : p.by_query;
  }

  // dK or dQ, whichever axis is owned.
  JSA_INLINE static const Tensor& gradient(const BackwardParams& p) {
    return kOwnsKeys ? p.d_key : p.d_query;
  }

  static Schedule schedule(const BackwardParams& p, int l2_bytes, int own_rows) {
    return Schedule::make<kOwn>(p, l2_bytes, gradient(p).heads, own_rows);
  }

  JSA_DEVICE static Factors owned(const BackwardParams& p, int query_head) {
    return factors<kOwnsKeys>(p, query_head);
  }

  JSA_DEVICE static Factors streamed(const BackwardParams& p, int query_head) {
    return factors<!kOwnsKeys>(p, query_head);
  }

  // The workspace's row for the first query of a fragment that starts at token `own_start`.
  JSA_DEVICE static int64_t first_row(const BackwardParams& p, int batch, int own_start,
                                      const Step& step) {
    return workspace_row(p, batch, step.head, kOwnsKeys ? step.start : own_start);
  }

 private:
  template <bool kOfKeys>
  JSA_DEVICE static Factors factors(const BackwardParams& p, int query_head) {
    if (kOfKeys) return {p.key, p.value, p.key_head(query_head)};
    return {p.query, p.d_out, query_head};
  }
};

}  // namespace jsa::cuda
