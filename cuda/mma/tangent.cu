#include "cuda/mma/tangent.cuh"

#include "cuda/dispatch.cuh"

namespace jsa::cuda::mma {

using namespace tangent_pass;

cudaError_t tangent(const TangentParams& p, const Launch& launch) {
  return with_config<Config>(p, launch, [&](auto config) {
    using C = decltype(config);
    const auto schedule =
        Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, kOwnQueries);
    return start_attention(Slot::kByQuery, kListed<tangent_kernel<C>>, schedule.num_items, kThreads,
                           sizeof(typename C::Storage), launch, p, schedule);
  });
}

}  // namespace jsa::cuda::mma
