// Compiled once for each instruction set, which JSA_ISA names.
#include "cpu/backward.h"
#include "cpu/elements.h"
#include "cpu/forward.h"
#include "cpu/paged.h"
#include "cpu/rows.h"
#include "cpu/selection.h"
#include "cpu/steps.h"

namespace jsa::cpu::JSA_ISA {

Kernels kernels() {
  return {[](const AttentionParams& p) {
            return with_dtype(p.dtype,
                              [&](auto element) { return Forward<decltype(element)>::tasks(p); });
          },
          [](const BackwardParams& p, int threads) {
            return with_dtype(p.dtype, [&](auto element) {
              return Backward<decltype(element)>::tasks(p, threads);
            });
          },
          [](const RowParams& p) {
            return with_dtype(
                p.dtype, [&](auto element) { return RowEngine<decltype(element)>::forward(p); });
          },
          [](const RowBackwardParams& p, Axis own) {
            return with_dtype(p.dtype, [&](auto element) {
              return RowEngine<decltype(element)>::backward(p, own);
            });
          },
          [](const StepParams& p, StepKind kind) {
            return with_dtype(
                p.dtype, [&](auto element) { return Steps<decltype(element)>::tasks(p, kind); });
          },
          [](const SelectionParams& p) {
            return with_dtype(p.dtype,
                              [&](auto element) { return Selection<decltype(element)>::tasks(p); });
          },
          [](const PagedParams& p) {
            return p.dtype == DType::kFloat64 ? Paged<double>::tasks(p) : Paged<float>::tasks(p);
          },
          packed_product};
}

}  // namespace jsa::cpu::JSA_ISA
