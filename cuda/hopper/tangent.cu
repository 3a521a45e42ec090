#include "cuda/hopper/tangent.cuh"

#include "cuda/hopper/launch.cuh"

namespace jsa::cuda::hopper {

using namespace tangent_pass;

cudaError_t tangent(const TangentParams& p, const Launch& launch) {
  return with_config<Config>(p, launch, [&](auto config) {
    using C = decltype(config);
    Problem tangents = p;
    tangents.query = p.along.query, tangents.key = p.along.key, tangents.value = p.along.value;
    TensorMaps maps, d_maps;
    JSA_RETURN_IF_ERROR(describe_tensors<C>(maps, p));
    JSA_RETURN_IF_ERROR(describe_tensors<C>(d_maps, tangents));
    const auto schedule =
        Schedule::make<Axis::kQuery>(p, launch.l2_bytes / 2, p.query.heads, kTile);
    JSA_RETURN_IF_ERROR(clear_counter_if_used(schedule, launch));
    return start_persistent<Storage<C>>(Slot::kByQuery, kListed<tangent_kernel<C>>, schedule,
                                        launch, p, maps, d_maps);
  });
}

}  // namespace jsa::cuda::hopper
