#include "cuda/mma/forward.cuh"

#include "cuda/dispatch.cuh"

namespace jsa::cuda::mma {

using namespace forward_pass;

cudaError_t forward(const AttentionParams& p, const Launch& launch) {
  return with_config<Config>(p, launch, [&](auto config) {
    using C = decltype(config);
    const auto schedule =
        Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, C::kOwnQueries);
    return start_attention(Slot::kByQuery, kListed<forward_kernel<C>>, schedule.num_items, kThreads,
                           sizeof(typename C::Storage), launch, p, schedule);
  });
}

}  // namespace jsa::cuda::mma
