// Runs before the tile kernels' backward pass: each query's shift (its lse) and delta.
#include "cuda/device/saved_softmax.cuh"
#include "cuda/dispatch.cuh"

namespace jsa::cuda {
namespace {

constexpr int kLanesPerQuery = 8;
constexpr int kQueriesPerBlock = 32;
constexpr int kThreads = kLanesPerQuery * kQueriesPerBlock;

template <typename T>
using Octet = Vector<T, 8>;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ BackwardParams p, Workspace workspace, int sum_columns) {
  using Real = RealOf<T>;
  // Heads vary fastest, as they do in memory.
  const int blocks_per_head = padded_queries(p) / kQueriesPerBlock;
  const int head = blockIdx.x % p.query.heads;
  const int first_query = blockIdx.x / p.query.heads % blocks_per_head * kQueriesPerBlock;
  const int batch = blockIdx.x / p.query.heads / blocks_per_head;
  const int place = first_query + threadIdx.x / kLanesPerQuery,
            member = threadIdx.x % kLanesPerQuery;

  const int query = p.out.address(batch, place);
  const auto statistics = Statistics<Real>::of(p, batch, query, head);
  Real dot = 0, d_lse = 0;
  if (query >= 0) {
    d_lse = *p.d_lse.row<Real>(batch, query, head);
    const auto* out = reinterpret_cast<const Octet<T>*>(p.out.row<T>(batch, query, head));
    const auto* d_out = reinterpret_cast<const Octet<T>*>(p.d_out.row<T>(batch, query, head));
    const int octets = p.has_delta ? 0 : p.out.width / 8;
    _Pragma("unroll 2")
    for (int i = member; i < octets; i += kLanesPerQuery) {
      const Octet<T> a = out[i], b = d_out[i];
      JSA_UNROLL
      for (int e = 0; e < 8; ++e) dot += Real(a.value[e]) * Real(b.value[e]);
    }
  }

  // These are not the sums of this block's queries: clearing them in memory order is faster.
  float4* const sums = reinterpret_cast<float4*>(
      workspace.d_query + int64_t{blockIdx.x} * kQueriesPerBlock * sum_columns);
  for (int i = threadIdx.x; i < kQueriesPerBlock * sum_columns / 4; i += kThreads) sums[i] = {};
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.counter = 0;

  JSA_UNROLL
  for (int step = 1; step < kLanesPerQuery; step *= 2) dot += __shfl_xor_sync(kAllLanes, dot, step);
  const int64_t row = workspace_row(p, batch, head, place);
  const Real shift = Base<T>::shift(statistics.row_max, statistics.log_sum);
  if (member == 0) {
    static_cast<Real*>(workspace.shift)[row] = shift;
    static_cast<Real*>(workspace.delta)[row] =
        statistics.log_sum == kLowest<Real> ? 0 : dot - d_lse;
    static_cast<Statistics<Real>*>(workspace.statistics)[row] = statistics.if_large(shift);
  }
  const bool any_large = __syncthreads_or(shift == 0);
  if (threadIdx.x == 0) workspace.any_large[row / kQueriesPerBlock] = any_large;
}

}  // namespace

cudaError_t prepare_backward(const BackwardParams& p, const Launch& launch, int sum_columns) {
  const unsigned blocks = workspace_row(p, p.batch, 0, 0) / kQueriesPerBlock;
  return with_dtype(p.dtype, [&](auto element) {
    return start_kernel(kListed<prepare_kernel<decltype(element)>>, blocks, kThreads, 0, launch, p,
                        launch.workspace, sum_columns);
  });
}

}  // namespace jsa::cuda
