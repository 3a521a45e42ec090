#include "cuda/rows/tangents.cuh"

#include "cuda/rows/launch.cuh"

namespace jsa::cuda::rows {

cudaError_t tangent(const RowTangentParams& p, const Launch& launch, const Scratch& scratch) {
  return run_from_nvrtc<Tangent>(Axis::kQuery, p, launch, scratch);
}

cudaError_t second_order(Axis own, const RowSecondOrderParams& p, const Launch& launch,
                         const Scratch& scratch) {
  return run_from_nvrtc<BackwardTangent>(own, p, launch, scratch);
}

}  // namespace jsa::cuda::rows
