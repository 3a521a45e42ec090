// The kernels before and after a pass by entry (entries.cuh): one finds each query's shift and
// delta, and the other merges its entries' partial results.
#include "cuda/gathered/launch.cuh"

namespace jsa::cuda::gathered {
namespace {

constexpr int kThreads = 128, kShift = 5, kRows = 1 << kShift, kBatch = 8;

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

// A thread for each 16 bytes of the result. With kIsSoftmax the entries are weighted by their
// lse, and otherwise added.
template <typename T, bool kIsSoftmax>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ RowParams p, const EntrySchedule schedule,
                 const __grid_constant__ EntryResults partials,
                 const __grid_constant__ Tensor result, const Divisor vectors) {
  const int set = blockIdx.y, own = threadIdx.x, rows = kThreads / vectors;
  const int row = blockIdx.x * rows + own / vectors, column = own % vectors * 8;
  const int token = row / schedule.together, member = row % schedule.together;
  if (own / vectors >= rows || token >= result.tokens) return;
  const HeadSet heads = schedule.head_set(set);
  const RowWalk<> walk(p.by_query, p.by_query.matrix(heads.batch, heads.first_head));
  const auto number = [&](const Tensor& of, int entry) {
    return *of.result_row<float>(set, entry, member);
  };

  float top = kLowest<float>, total = 0, sums[8] = {}, factor = 1;
  JSA_LOOP
  for (int first = walk.offset(token), end = walk.offset(token + 1); first < end; first += kBatch) {
    // A batch's loads all start before the first is needed.
    bool is_kept[kBatch];
    JSA_UNROLL
    for (int n = 0; n < kBatch; ++n)
      is_kept[n] =
          (first + n < end) & (ListedBlock::of(p, heads, lesser(first + n, end - 1)).block >= 0);
    uint4 partial[kBatch] = {};
    float row_max[kBatch], log_sum[kBatch], highest = top;
    JSA_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      row_max[n] = kLowest<float>, log_sum[n] = -INFINITY;
      if (!is_kept[n]) continue;
      partial[n] =
          *reinterpret_cast<uint4*>(partials.out.result_row<T>(set, first + n, member) + column);
      if (kIsSoftmax) row_max[n] = number(partials.row_max, first + n);
      if (kIsSoftmax) log_sum[n] = number(partials.log_sum, first + n);
    }
    if (kIsSoftmax) {
      JSA_UNROLL
      for (const float x : row_max) highest = fmaxf(highest, x);
      const float correction = __expf(top - highest);
      top = highest, total *= correction;
      JSA_UNROLL
      for (float& sum : sums) sum *= correction;
    }
    JSA_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      const float weight = kIsSoftmax ? __expf(row_max[n] - top + log_sum[n]) : 1;
      const auto eight = bit_cast<Vector<T, 8>>(partial[n]);
      JSA_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += weight * float(eight.value[i]);
      total += weight;
    }
  }
  const int head = heads.first_head + member;
  if (kIsSoftmax) {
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
  const int vectors = result.width / 8;
  const int64_t rows = int64_t{result.tokens} * schedule.together.value();
  if (rows > INT32_MAX - kThreads) return cudaErrorInvalidConfiguration;
  const auto start = [&](auto element) {
    using T = decltype(element);
    return start_kernel(
        is_softmax ? kListed<merge_kernel<T, true>> : kListed<merge_kernel<T, false>>,
        dim3(ceil_div<int>(rows, kThreads / vectors), schedule.sets), kThreads, 0, launch, p,
        schedule, partials, result, Divisor(vectors));
  };
  return p.dtype == DType::kFloat16 ? start(__half{}) : start(__nv_bfloat16{});
}

}  // namespace jsa::cuda::gathered
