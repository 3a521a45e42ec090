#include "cuda/general/forward.cuh"

#include "cuda/general/launch.cuh"

namespace jsa::cuda::general {

cudaError_t forward(const AttentionParams& p, const Launch& launch) {
  return with_products(p, [&](auto* products) {
    using P = std::remove_pointer_t<decltype(products)>;
    const auto schedule = Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, kOwnRows);
    const auto start = [&](int first, int count) {
      return start_attention(Slot::kByQuery, kListed<forward_kernel<P>>,
                             dim3(schedule.num_items, count), kThreads, 0, launch, p, schedule,
                             first);
    };
    const int blocks = ceil_div(p.out.width, P::kResultColumns);
    if (!p.out.accumulates || blocks == 1) return start(0, blocks);
    // All blocks of columns read the earlier statistics. Block 0 overwrites them, so it goes last.
    JSA_RETURN_IF_ERROR(start(1, blocks - 1));
    return start(0, 1);
  });
}

}  // namespace jsa::cuda::general
