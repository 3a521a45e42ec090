#include "cuda/gathered/launch.cuh"
#include "cuda/gathered/mma_sync.cuh"

namespace jsa::cuda::gathered {

cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch) {
  return with_mma<Of32Rows>(p, launch,
                            [&](auto mma) { return launch_on_pages<decltype(mma)>(p, launch); });
}

}  // namespace jsa::cuda::gathered
