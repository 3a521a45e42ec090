// The scale, the sinks, and the softmax's epilogue.
#pragma once

#include "common/params.h"

namespace jsa {

JSA_INLINE int query_offset(const Problem& p, int batch) {
  return p.scores.offsets ? *p.scores.offsets.of<int32_t>(batch) : 0;
}

template <typename Real>
JSA_INLINE Real scale_of(const Problem& p, int batch) {
  return p.scores.scale ? *p.scores.scale.of<Real>(batch) : static_cast<Real>(p.scale);
}

template <typename Real>
JSA_INLINE Real sink_of(const Problem& p, int batch, int head) {
  return p.scores.sinks ? *p.scores.sinks.of<Real>(batch, head) : -INFINITY;
}

// The epilogue of one query's softmax. `top` is a logit near the largest, and `total` the sum of
// exp(logit - top). It merges in the sink and, if the results accumulate, the earlier call's.
template <typename Real>
class RowResult {
 public:
  JSA_INLINE RowResult(const Problem& p, int batch, int token, int head, Real top, Real total)
      : factor(p.scores.boost), row_max_(top), total_(total) {
    if (const Real sink = sink_of<Real>(p, batch, head); sink != -INFINITY) join(sink, 0);
    if (p.out.accumulates) {
      earlier_factor = join(*p.row_max.result_row<Real>(batch, token, head),
                            *p.log_sum.result_row<Real>(batch, token, head));
    }
    if (total_ != 0) factor /= total_, earlier_factor /= total_;
  }

  JSA_INLINE void store_statistics(const Problem& p, int batch, int token, int head) const {
    *p.row_max.result_row<Real>(batch, token, head) = row_max_;
    *p.log_sum.result_row<Real>(batch, token, head) =
        total_ == 0 ? kLowest<Real> : Real(log(total_));
  }

  Real factor;              // multiplies the weighted sum of values
  Real earlier_factor = 0;  // multiplies what `out` already holds

 private:
  // Merges in another softmax, and returns that one's sum relative to the new maximum.
  JSA_INLINE Real join(Real row_max, Real log_sum) {
    const Real top = greater(row_max_, row_max), correction = exp(row_max_ - top);
    const Real sum = exp(row_max - top + log_sum);
    row_max_ = top, factor *= correction, total_ = total_ * correction + sum;
    return sum;
  }

  Real row_max_, total_;
};

}  // namespace jsa
