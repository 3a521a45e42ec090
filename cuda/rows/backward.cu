#include "cuda/rows/backward.cuh"

#include "cuda/rows/launch.cuh"

namespace jsa::cuda::rows {

cudaError_t backward(Axis own, const RowBackwardParams& p, const Launch& launch,
                     const Scratch& scratch) {
  if (p.edges->any()) return run_from_nvrtc<Backward>(own, p, launch, scratch);
  return with_subwarp(p, [&](auto subwarp) {
    using Subwarp = decltype(subwarp);
    return own == Axis::kQuery
               ? run_pass<Backward<Subwarp, Axis::kQuery>>(p, launch, scratch)
               : run_pass<Backward<Subwarp, Axis::kKey>>(p, launch, scratch, Slot::kByKey);
  });
}

}  // namespace jsa::cuda::rows
