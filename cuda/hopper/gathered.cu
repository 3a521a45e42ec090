#include "cuda/hopper/gathered.cuh"

#include "cuda/gathered/launch.cuh"

namespace jsa::cuda::hopper {

cudaError_t gather(gathered::Pass pass, const RowParams& p, const Launch& launch) {
  return gathered::launch_with<Mma>(pass, p, launch);
}

}  // namespace jsa::cuda::hopper
