// The kernels before and after a pass by entry (entries.cuh): one finds each query's shift and
// delta, and the other merges its entries' partial results.
#include "cuda/gathered/launch.cuh"

namespace jsa::cuda::gathered {
namespace {

constexpr int kThreads = 128, kShift = 5, kRows = 1 << kShift;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ RowBackwardParams p, int* any_large) {
  __shared__ QueryNumbers<1, kRows> numbers;
  const int block_rows = ceil_div(p.query.tokens, kRows), block_row = blockIdx.x / p.query.heads;
  const Owned owned{block_row / block_rows,
                    int(blockIdx.x % p.query.heads),
                    block_row % block_rows * kRows,
                    0,
                    kRows,
                    kShift,
                    p.query.tokens};
  prepare_queries<T, kRows, kThreads, 256>(p, owned, numbers, any_large);
}

// A thread for each 16 bytes of the result. With `is_softmax` the entries are weighted by their
// lse, and otherwise added.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ RowParams p, const EntrySchedule schedule,
                 const __grid_constant__ EntryResults partials,
                 const __grid_constant__ Tensor result, bool is_softmax) {
  const int vectors = result.width / 8, together = schedule.together.value(), set = blockIdx.y;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index / vectors / together >= result.tokens) return;
  const int column = index % vectors * 8, member = index / vectors % together,
            token = index / vectors / together;
  const HeadSet heads = schedule.head_set(set);
  const RowWalk<> walk(p.by_query, p.by_query.matrix(heads.batch, heads.first_head));
  const auto for_each_entry = [&](auto visit) {
    _Pragma("unroll 4")
    for (int entry = walk.offset(token), end = walk.offset(token + 1); entry < end; ++entry) {
      if (ListedBlock::of(p, heads, entry).block >= 0) visit(entry);
    }
  };
  const auto number = [&](const Tensor& of, int entry) {
    return *of.result_row<float>(set, entry, member);
  };

  float top = kLowest<float>, total = 0, sums[8] = {}, factor = 1;
  if (is_softmax)
    for_each_entry([&](int entry) { top = fmaxf(top, number(partials.row_max, entry)); });
  for_each_entry([&](int entry) {
    const auto partial =
        *reinterpret_cast<Vector<T, 8>*>(partials.rows.result_row<T>(set, entry, member) + column);
    const float weight =
        is_softmax ? __expf(number(partials.row_max, entry) - top + number(partials.log_sum, entry))
                   : 1;
    JSA_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] += weight * float(partial.value[i]);
    total += weight;
  });
  const int head = heads.first_head + member;
  if (is_softmax) {
    const RowResult<float> merged(p, heads.batch, token, head, top, total);
    if (column == 0) merged.store_statistics(p, heads.batch, token, head);
    factor = merged.factor / float(p.scores.boost);  // the partials already have the boost
  }
  Vector<uint32_t, 4> packed;
  JSA_UNROLL
  for (int i = 0; i < 4; ++i)
    packed.value[i] = pack_pair<T>(factor * sums[2 * i], factor * sums[2 * i + 1]);
  *reinterpret_cast<Vector<uint32_t, 4>*>(result.result_row<T>(heads.batch, token, head) + column) =
      packed;
}

}  // namespace

cudaError_t prepare_entries(const RowBackwardParams& p, const Launch& launch) {
  const int64_t blocks = int64_t{p.batch} * p.query.heads * ceil_div(p.query.tokens, kRows);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  JSA_RETURN_IF_ERROR(cudaMemsetAsync(launch.workspace.counter, 0, sizeof(int), launch.stream));
  const auto& kernel = p.dtype == DType::kFloat16 ? kListed<prepare_kernel<__half>>
                                                  : kListed<prepare_kernel<__nv_bfloat16>>;
  return start_kernel(kernel, blocks, kThreads, 0, launch, p, launch.workspace.counter);
}

cudaError_t merge_entries(const RowParams& p, const EntrySchedule& schedule,
                          const EntryResults& partials, const Tensor& result, bool is_softmax,
                          const Launch& launch) {
  const int64_t threads = int64_t{result.tokens} * schedule.together.value() * (result.width / 8);
  const auto& kernel = p.dtype == DType::kFloat16 ? kListed<merge_kernel<__half>>
                                                  : kListed<merge_kernel<__nv_bfloat16>>;
  return start_kernel(kernel, dim3(ceil_div<int64_t>(threads, kThreads), schedule.sets), kThreads,
                      0, launch, p, schedule, partials, result, is_softmax);
}

}  // namespace jsa::cuda::gathered
