#include "cuda/hopper/query_gradient.cuh"

#include "cuda/hopper/launch.cuh"

namespace jsa::cuda::hopper {

using namespace query_pass;

cudaError_t query_gradient(const BackwardParams& p, const Launch& launch) {
  Launch padded = launch;  // This kernel's values are always as wide as its keys.
  if (launch.head_size == 192) padded.head_size = 256;
  return with_config<Config>(p, padded, [&](auto config) {
    using C = decltype(config);
    TensorMaps maps;
    JSA_RETURN_IF_ERROR(describe_tensors<C>(maps, p, &p.d_out));
    const auto schedule = Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, kTile);
    JSA_RETURN_IF_ERROR(clear_counter_if_used(schedule, launch));
    return start_persistent<Storage<C>>(Slot::kByQuery, kListed<query_gradient_kernel<C>>, schedule,
                                        launch, p, maps);
  });
}

}  // namespace jsa::cuda::hopper
