#include "cuda/general/backward.cuh"

#include "cuda/general/launch.cuh"

namespace jsa::cuda::general {

namespace {

template <typename P, Axis kOwn>
cudaError_t launch_side(const BackwardParams& p, const Launch& launch, int columns) {
  const Schedule schedule = BackwardSide<kOwn>::schedule(p, launch.l2_bytes, kOwnRows);
  const dim3 blocks(schedule.num_items, ceil_div(columns, P::kResultColumns));
  return start_attention(slot_of(kOwn), kListed<backward_kernel<P, kOwn>>, blocks, kThreads, 0,
                         launch, p, schedule, launch.workspace);
}

}  // namespace

cudaError_t backward(const BackwardParams& p, const Launch& launch) {
  JSA_RETURN_IF_ERROR(prepare_backward(p, launch, /*sum_columns=*/0));
  return with_products(p, [&](auto* products) {
    using P = std::remove_pointer_t<decltype(products)>;
    if (p.only_measures) return launch_side<P, Axis::kQuery>(p, launch, /*columns=*/1);
    JSA_RETURN_IF_ERROR((launch_side<P, Axis::kQuery>(p, launch, p.query.width)));
    return launch_side<P, Axis::kKey>(p, launch, greater(p.key.width, p.value.width));
  });
}

}  // namespace jsa::cuda::general
