#include "cuda/gathered/launch.cuh"
#include "cuda/hopper/gathered.cuh"

namespace jsa::cuda::hopper {

cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch) {
  return gathered::with_mma<Mma>(
      p, launch, [&](auto mma) { return gathered::launch_on_pages<decltype(mma)>(p, launch); });
}

}  // namespace jsa::cuda::hopper
