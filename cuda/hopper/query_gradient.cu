#include "cuda/hopper/query_gradient.cuh"

#include "cuda/hopper/launch.cuh"

namespace jsa::cuda::hopper {

using namespace query_pass;

cudaError_t query_gradient(const BackwardParams& p, const Launch& launch) {
  Launch padded = launch;  // This kernel's head sizes are powers of two.
  if (launch.head_size % 3 == 0) padded.head_size += launch.head_size / 3;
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
