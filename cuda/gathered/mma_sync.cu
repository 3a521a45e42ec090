#include "cuda/gathered/mma_sync.cuh"

#include "cuda/gathered/launch.cuh"

namespace jsa::cuda::gathered {

cudaError_t on_mma(Pass pass, int rows, const RowParams& p, const Launch& launch) {
  return rows <= 16 ? launch_with<Of16Rows>(pass, p, launch)
                    : launch_with<Of32Rows>(pass, p, launch);
}

}  // namespace jsa::cuda::gathered
