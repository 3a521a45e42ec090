// Compiled once for each instruction set, which JSA_ISA names.
#include "cpu/backward.h"
#include "cpu/elements.h"
#include "cpu/forward.h"
#include "cpu/paged.h"
#include "cpu/rows.h"
#include "cpu/selection.h"
#include "cpu/steps.h"
#include "cpu/tangents.h"
#include "cpu/tile_pairs.h"

namespace jsa::cpu::JSA_ISA {
namespace {

template <template <typename> class Pass, template <typename, Axis> class Pairs, typename Params>
Tasks<Params> by_query(const Params& p) {
  return with_real(p.dtype, [&](auto real) {
    return owner_tasks<Pass<Pairs<decltype(real), Axis::kQuery>>>(p);
  });
}

template <template <typename> class Pass, template <typename, Axis> class Pairs, typename Params>
Tasks<Params> on_side(const Params& p, Axis own) {
  if (own == Axis::kQuery) return by_query<Pass, Pairs>(p);
  return with_real(
      p.dtype, [&](auto real) { return owner_tasks<Pass<Pairs<decltype(real), Axis::kKey>>>(p); });
}

Tasks<StepParams> step(const StepParams& p, StepKind kind) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (kind == StepKind::kSddmm) return owner_tasks<Steps<T, StepKind::kSddmm>>(p);
    if (kind == StepKind::kSpmm) return owner_tasks<Steps<T, StepKind::kSpmm>>(p);
    if (kind == StepKind::kSoftmax) return owner_tasks<Steps<T, StepKind::kSoftmax>>(p);
    return owner_tasks<Steps<T, StepKind::kSoftmaxTangent>>(p);
  });
}

}  // namespace

Kernels kernels() {
  return {[](const AttentionParams& p) {
            return with_real(p.dtype, [&](auto real) { return Forward<decltype(real)>::tasks(p); });
          },
          [](const BackwardParams& p, int threads) {
            return with_real(
                p.dtype, [&](auto real) { return Backward<decltype(real)>::tasks(p, threads); });
          },
          by_query<RowForward, RowPairs>,
          on_side<RowBackward, RowPairs>,
          by_query<Tangent, TilePairs>,
          by_query<Tangent, RowPairs>,
          on_side<BackwardTangent, TilePairs>,
          on_side<BackwardTangent, RowPairs>,
          step,
          [](const SelectionParams& p) {
            return with_dtype(p.dtype,
                              [&](auto element) { return Selection<decltype(element)>::tasks(p); });
          },
          [](const PagedParams& p) {
            return with_real(p.dtype, [&](auto real) { return Paged<decltype(real)>::tasks(p); });
          },
          packed_product};
}

}  // namespace jsa::cpu::JSA_ISA
