#include "cuda/hopper/backward.cuh"

#include "cuda/hopper/launch.cuh"

namespace jsa::cuda::hopper {

using namespace backward_pass;

namespace {

constexpr int kRoundingWarps = 4;

template <typename C>
__global__ void __launch_bounds__(32 * kRoundingWarps)
    round_sums_kernel(const __grid_constant__ BackwardParams p, const Workspace workspace) {
  __shared__ __align__(16) char staging[kRoundingWarps][kStoreStagingBytes];
  const int blocks_per_head = padded_queries(p) / (16 * kRoundingWarps);
  const int head = blockIdx.x % p.query.heads;
  const int query = (blockIdx.x / p.query.heads % blocks_per_head * kRoundingWarps + warp()) * 16;
  const int batch = blockIdx.x / p.query.heads / blocks_per_head;
  if (query >= p.query.places()) return;

  const float* sums = query_sums<C>(workspace, workspace_row(p, batch, head, query), 0);
  float d_query[C::kHeadSize / 2];
  JSA_UNROLL
  for (int j = 0; j < C::kHeadSize / 8; ++j) {
    const float4 entries = __ldg(reinterpret_cast<const float4*>(sums) + 32 * j + lane());
    memcpy(d_query + 4 * j, &entries, sizeof(entries));
  }
  const float scale = scale_of<float>(p, batch);
  store_fragment<typename C::T, C::kMayReorder>(d_query, {scale, scale}, staging[warp()], p.d_query,
                                                batch, query, head);
}

template <typename C>
cudaError_t launch_backward(const BackwardParams& p, const Launch& launch) {
  TensorMaps maps;
  JSA_RETURN_IF_ERROR(describe_tensors<C>(maps, p, &p.d_out));
  JSA_RETURN_IF_ERROR(prepare_backward(p, launch, p.reproducible ? 0 : C::kHeadSize));
  const auto schedule = Schedule::make<Axis::kKey>(p, launch.l2_bytes, p.d_key.heads, C::kOwnKeys);
  JSA_RETURN_IF_ERROR(start_persistent<Storage<C>>(Slot::kByKey, kListed<backward_kernel<C>>,
                                                   schedule, launch, p, maps));
  if (p.reproducible) return query_gradient(p, launch);
  const unsigned blocks = workspace_row(p, p.batch, 0, 0) / (16 * kRoundingWarps);
  return start_kernel(kListed<round_sums_kernel<C>>, blocks, 32 * kRoundingWarps, 0, launch, p,
                      launch.workspace);
}

}  // namespace

cudaError_t backward(const BackwardParams& p, const Launch& launch) {
  if (p.only_measures) {
    JSA_RETURN_IF_ERROR(prepare_backward(p, launch, /*sum_columns=*/0));
    return query_gradient(p, launch);
  }
  return with_shape<Config, /*kWidestInOrder=*/0>(
      p, launch, [&](auto config) { return launch_backward<decltype(config)>(p, launch); });
}

}  // namespace jsa::cuda::hopper
