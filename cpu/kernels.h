// The kernels of one instruction set, as tasks that any thread may run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/packed.h"
#include "common/paged.h"
#include "common/params.h"
#include "common/selection.h"

namespace jsa::cpu {

constexpr size_t kScratchAlignment = 64;

// Independent tasks, to be started in order. Each running task needs `scratch_bytes` to itself.
// A thread keeps its scratch from task to task, and first finds zeros in its first 64 bytes.
template <typename Params>
struct Tasks {
  int64_t count;
  size_t scratch_bytes;
  void (*run)(const Params& p, int64_t task, void* scratch);
};

// Passes that run by query and then by key.
template <typename Params>
using TwoPasses = Tasks<Params> (*)(const Params& p, Axis own);

struct Kernels {
  Tasks<AttentionParams> (*forward)(const AttentionParams& p);
  Tasks<BackwardParams> (*backward)(const BackwardParams& p, int threads);
  Tasks<RowParams> (*row_forward)(const RowParams& p);
  TwoPasses<RowBackwardParams> row_backward;
  Tasks<TangentParams> (*tangent)(const TangentParams& p);
  Tasks<RowTangentParams> (*row_tangent)(const RowTangentParams& p);
  TwoPasses<SecondOrderParams> second_order;
  TwoPasses<RowSecondOrderParams> row_second_order;
  Tasks<StepParams> (*step)(const StepParams& p, StepKind kind);
  Tasks<SelectionParams> (*select_keys)(const SelectionParams& p);
  Tasks<PagedParams> (*paged)(const PagedParams& p);
  Tasks<PackedParams> (*packed_product)(const PackedParams& p, int threads);
  bool has_amx = false;  // or its emulation
};

// kernels.cc and packed/product.cc are compiled once for each of these namespaces.
namespace baseline {
Kernels kernels();
Tasks<PackedParams> packed_product(const PackedParams& p, int threads);
// The AMX kernel, with plain loops for its instructions.
Tasks<PackedParams> packed_product_on_tiles(const PackedParams& p, int threads);
}  // namespace baseline
namespace avx2 {
Kernels kernels();
Tasks<PackedParams> packed_product(const PackedParams& p, int threads);
}  // namespace avx2
namespace avx512 {
Kernels kernels();
Tasks<PackedParams> packed_product(const PackedParams& p, int threads);
}  // namespace avx512
// With 16-bit expansion and dot products, which only the packed product uses.
namespace avx512bf16 {
Tasks<PackedParams> packed_product(const PackedParams& p, int threads);
Tasks<PackedParams> packed_product_on_tiles(const PackedParams& p, int threads);
}  // namespace avx512bf16

}  // namespace jsa::cpu
