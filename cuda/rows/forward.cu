#include "cuda/rows/forward.cuh"

#include "cuda/rows/launch.cuh"

namespace jsa::cuda::rows {

cudaError_t forward(const RowParams& p, const Launch& launch, const Scratch& scratch) {
  if (p.edges->any()) return run_from_nvrtc<Forward>(Axis::kQuery, p, launch, scratch);
  const Slot slot = p.renews_above > 0 ? Slot::kRenewal : Slot::kByQuery;
  return with_subwarp(p, [&](auto subwarp) {
    return run_pass<Forward<decltype(subwarp)>>(p, launch, scratch, slot);
  });
}

}  // namespace jsa::cuda::rows
