#include "cuda/mma/backward.cuh"

#include "cuda/dispatch.cuh"

namespace jsa::cuda::mma {

using namespace backward_pass;

namespace {

template <typename C, Axis kOwn>
cudaError_t launch_side(const BackwardParams& p, const Launch& launch) {
  const Schedule schedule = BackwardSide<kOwn>::schedule(p, launch.l2_bytes, kOwnRows);
  const dim3 blocks(schedule.num_items, C::kHeadSize / C::template kColumns<kOwn>);
  return start_attention(slot_of(kOwn), kListed<backward_kernel<C, kOwn>>, blocks, kThreads,
                         sizeof(typename C::Storage), launch, p, schedule, launch.workspace);
}

}  // namespace

cudaError_t backward(const BackwardParams& p, const Launch& launch) {
  JSA_RETURN_IF_ERROR(prepare_backward(p, launch, /*sum_columns=*/0));
  return with_config<Config>(p, launch, [&](auto config) {
    using C = decltype(config);
    JSA_RETURN_IF_ERROR((launch_side<C, Axis::kQuery>(p, launch)));
    return p.only_measures ? cudaSuccess : launch_side<C, Axis::kKey>(p, launch);
  });
}

}  // namespace jsa::cuda::mma
