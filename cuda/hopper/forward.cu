#include "cuda/hopper/forward.cuh"

#include "cuda/hopper/launch.cuh"

namespace jsa::cuda::hopper {

using namespace forward_pass;

namespace {

template <typename C>
cudaError_t launch_forward(const AttentionParams& p, const Launch& launch) {
  TensorMaps maps;
  JSA_RETURN_IF_ERROR(describe_tensors<C>(maps, p));
  const auto schedule = Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, kTile);
  JSA_RETURN_IF_ERROR(clear_counter_if_used(schedule, launch));
  return start_persistent<Storage<C>>(Slot::kByQuery, kListed<forward_kernel<C>>, schedule, launch,
                                      p, maps);
}

}  // namespace

cudaError_t forward(const AttentionParams& p, const Launch& launch) {
  return with_shape<Config, /*kWidestInOrder=*/64>(
      p, launch, [&](auto config) { return launch_forward<decltype(config)>(p, launch); });
}

}  // namespace jsa::cuda::hopper
