// The kernels before and after a pass over split keys: see split_keys.cuh.
#include <utility>

#include "cuda/dispatch.cuh"
#include "cuda/gathered/paged_walk.cuh"

namespace jsa::cuda::gathered {
namespace {

constexpr int kSchedulerThreads = 1024, kMergeThreads = 256;
// In tiles of keys: the shortest split, and what it costs to start and finish a task.
constexpr int kShortestSplit = 2;
constexpr float kTaskOverhead = 1.5f;
// The most tasks beyond one for each unit. See _backends/split_scratch.py.
constexpr int kMostExtraTasks = 2048;

// How many live tiles a unit has. An estimate will do: any number of splits gives the same result.
JSA_DEVICE int count_tiles(const PagedParams& p, const Unit& unit) {
  UnitRuns runs(p, unit);
  const uint4* const codes = reinterpret_cast<const uint4*>(runs.codes());
  int64_t total = 0;
  for (Run run; runs.next(run);) {
    int live = codes ? 0 : run.count;
    _Pragma("unroll 8")
    for (int i = run.number / 16; codes && i < ceil_div(run.number + run.count, 16); ++i) {
      const uint4 sixteen = __ldg(codes + i);
      for (const uint32_t four : {sixteen.x, sixteen.y, sixteen.z, sixteen.w})
        live += __popc(__vsetne4(four, kDead));
    }
    total += lesser(live, run.count);
  }
  return lesser<int64_t>(total, INT32_MAX / kTile);
}

JSA_DEVICE int count_splits(int tiles, int length) { return (greater(tiles, 1) - 1) / length + 1; }

// A warp's guess of the time, in tiles, that tasks of at most `length` would take on a GPU that
// runs `slots` of them at once. It is infinite if they would not fit in the scratch memory.
JSA_DEVICE float estimate_time(const SplitSchedule& s, int length, float total, float slots) {
  int tasks = 0, partials = 0, longest = 0;
  for (int unit = lane(); unit < s.units; unit += 32) {
    const auto [tiles, queries] = s.sizes[unit];
    if (queries <= 0) continue;
    const int splits = count_splits(tiles, length);
    tasks += splits, partials += splits > 1 ? splits * queries : 0;
    longest = greater(longest, ceil_div(tiles, splits));
  }
  tasks = __reduce_add_sync(kAllLanes, tasks), longest = __reduce_max_sync(kAllLanes, longest);
  partials = __reduce_add_sync(kAllLanes, partials);
  if (tasks > s.most_tasks || partials > s.partials.out.tokens) return INFINITY;
  const float mean = total / tasks;
  const float in_waves = ceilf(tasks / slots) * (mean + kTaskOverhead);
  return fmaxf(in_waves, fmaxf(total / slots - mean, kTaskOverhead) + longest);
}

// One thread block. Each warp tries a length of split, and the quickest is taken.
__global__ void __launch_bounds__(kSchedulerThreads)
    schedule_kernel(const __grid_constant__ PagedParams p, const __grid_constant__ SplitSchedule s,
                    float slots) {
  __shared__ unsigned long long all_tiles;
  __shared__ int most_tiles;
  __shared__ SplitCounts counts;
  __shared__ int partials;
  __shared__ float times[32];
  if (threadIdx.x == 0) all_tiles = most_tiles = partials = 0, counts = {0, 0, 1};
  __syncthreads();
  for (int first = 0; first < s.units; first += kSchedulerThreads) {
    int tiles = 0;
    if (const int number = first + threadIdx.x; number < s.units) {
      const Unit unit = s.unit(p, number);
      tiles = unit.item.count > 0 ? count_tiles(p, unit) : 0;
      s.sizes[number] = {tiles, unit.item.count};
    }
    const int sum = __reduce_add_sync(kAllLanes, tiles), most = __reduce_max_sync(kAllLanes, tiles);
    if (lane() == 0 && sum > 0) atomicAdd(&all_tiles, sum), atomicMax(&most_tiles, most);
  }
  __syncthreads();

  // From a quarter of a slot's share upwards, in steps of 9%. The last splits nothing.
  const auto candidate = [&](int n) -> int {
    const float length = ceilf(all_tiles / slots * exp2f(n / 8.0f - 2));
    return n == 31 ? INT32_MAX : int(fminf(fmaxf(length, kShortestSplit), INT32_MAX / kTile));
  };
  int length = INT32_MAX;
  if (most_tiles > candidate(0)) {
    const int own_warp = warp();
    const float time = estimate_time(s, candidate(own_warp), all_tiles, slots);
    if (lane() == 0) times[own_warp] = time;
    __syncthreads();
    // Positive floats are ordered as their bits are. A tie goes to the longer tasks.
    const uint32_t own = __float_as_uint(times[lane()]), least = __reduce_min_sync(kAllLanes, own);
    length = candidate(31 - __clz(__ballot_sync(kAllLanes, own == least)));
  }

  for (int number = threadIdx.x; number < s.units; number += kSchedulerThreads) {
    const auto [tiles, queries] = s.sizes[number];
    if (queries <= 0) continue;
    const int splits = count_splits(tiles, length);
    int first_partial = 0;
    if (splits > 1) {
      const auto [batch, first_head, item] = s.unit(p, number);
      first_partial = atomicAdd(&partials, splits * item.count);
      Merge* const merges = s.merges + atomicAdd(&counts.merges, item.count);
      atomicMax(&counts.most_splits, splits);
      for (int i = 0; i < item.count; ++i)
        merges[i] = {number, p.query.address(batch, item.first + i), splits,
                     first_partial + i * splits};
    }
    Task* const tasks = s.tasks + atomicAdd(&counts.tasks, splits);
    for (int i = 0; i < splits; ++i) tasks[i] = {number, i, splits, first_partial};
  }
  __syncthreads();
  if (threadIdx.x == 0) *s.counts = counts;
}

// A few adjacent lanes make eight columns of a result, and take its partial results in turns.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ PagedParams p, const __grid_constant__ SplitSchedule s,
                 const Divisor vectors) {
  using Real = RealOf<T>;
  using Octet = Vector<T, 8>;
  const SplitCounts counts = *s.counts;
  const int shift = lesser(32 - __clz((counts.most_splits - 1) / 4), 5), lanes = 1 << shift;
  const int all = counts.merges * s.together.value() * vectors.value(), own = lane() % lanes;
  const unsigned group = (kAllLanes >> (32 - lanes)) << (lane() - own);
  const auto across_lanes = [&](Real& x, auto join) {
    for (int step = 1; step < lanes; step *= 2) x = join(x, __shfl_xor_sync(group, x, step));
  };
  for (int n = (blockIdx.x * kMergeThreads + threadIdx.x) >> shift; n < all;
       n += gridDim.x * kMergeThreads >> shift) {
    const int row = n / vectors, column = n % vectors * 8, member = row % s.together;
    const Merge merge = s.merges[row / s.together];
    if (merge.token < 0) continue;
    const auto number = [&](const Tensor& of, int split) {
      return *of.result_row<Real>(0, merge.first_partial + split, member);
    };
    Real top = kLowest<Real>, total = 0, sums[8] = {};
    _Pragma("unroll 4")
    for (int i = own; i < merge.splits; i += lanes) top = fmax(top, number(s.partials.row_max, i));
    across_lanes(top, [](Real a, Real b) { return fmax(a, b); });
    _Pragma("unroll 4")
    for (int i = own; i < merge.splits; i += lanes) {
      const Octet part = *reinterpret_cast<const Octet*>(
          s.partials.out.result_row<T>(0, merge.first_partial + i, member) + column);
      const Real weight = exp(number(s.partials.row_max, i) - top + number(s.partials.log_sum, i));
      total += weight;
      JSA_UNROLL
      for (int e = 0; e < 8; ++e) sums[e] += weight == 0 ? 0 : weight * Real(part.value[e]);
    }
    const auto add = [](Real a, Real b) { return a + b; };
    across_lanes(total, add);
    const Real inverse = total == 0 ? 0 : 1 / total;
    Octet merged;
    JSA_UNROLL
    for (int e = 0; e < 8; ++e) across_lanes(sums[e], add), merged.value[e] = T(sums[e] * inverse);
    if (own > 0) continue;
    const int batch = merge.unit / s.sets / s.items;
    const int head = merge.unit % s.sets * s.together.value() + member;
    *reinterpret_cast<Octet*>(p.out.result_row<T>(batch, merge.token, head) + column) = merged;
    if (column > 0) continue;
    *p.row_max.result_row<Real>(batch, merge.token, head) = top;
    *p.log_sum.result_row<Real>(batch, merge.token, head) = total == 0 ? kLowest<Real> : log(total);
  }
}

}  // namespace

cudaError_t split_keys(const PagedParams& p, const Launch& launch, int own_rows, int per_processor,
                       SplitSchedule& s) {
  const int together = p.heads_together, sets = p.query.heads / together;
  const int64_t slices = ceil_div<int64_t>(int64_t{p.item_height} * together, own_rows);
  const int64_t units = int64_t{p.batch} * p.num_items() * sets;
  const int64_t slots = ceil_div<int64_t>(launch.multiprocessors * per_processor, slices);
  const int64_t most_tasks = units + lesser<int64_t>(4 * slots, kMostExtraTasks);
  if (most_tasks * slices > INT32_MAX - kSchedulerThreads) return cudaErrorInvalidConfiguration;
  s = {Divisor(p.num_items()), Divisor(sets), Divisor(together),
       Divisor(slices),        int(units),    int(most_tasks)};

  char* const scratch = static_cast<char*>(launch.scratch.data);
  int64_t used = 0;
  const auto take = [&](int64_t bytes) {
    return scratch + std::exchange(used, used + ceil_div<int64_t>(bytes, 16) * 16);
  };
  s.counts = reinterpret_cast<SplitCounts*>(take(sizeof(SplitCounts)));
  s.tasks = reinterpret_cast<Task*>(take(most_tasks * sizeof(Task)));
  s.sizes = reinterpret_cast<int2*>(take(units * sizeof(int2)));
  // The partial results get the rest, less what the four arrays may lose to alignment.
  const int64_t spare = launch.scratch.bytes - used - 4 * 16;
  if (spare < 0) return cudaErrorInvalidValue;
  const int narrow = element_bytes(p.dtype), wide = greater(narrow, 4);
  const int64_t each = int64_t{together} * (p.out.width * narrow + 2 * wide) + sizeof(Merge) / 2;
  const int partials = lesser<int64_t>(spare, INT32_MAX) / each;
  const auto partial = [&](int width, int bytes) {
    return Tensor{
        take(int64_t{partials} * together * width * bytes), {}, partials, together, width};
  };
  s.merges = reinterpret_cast<Merge*>(take(partials / 2 * sizeof(Merge)));
  s.partials = {partial(p.out.width, narrow), partial(1, wide), partial(1, wide)};
  return start_kernel(kListed<schedule_kernel>, 1, kSchedulerThreads, 0, launch, p, s,
                      float(launch.multiprocessors * per_processor) / slices);
}

cudaError_t merge_splits(const PagedParams& p, const Launch& launch, const SplitSchedule& s) {
  return with_dtype(p.dtype, [&](auto element) {
    return start_kernel(kListed<merge_kernel<decltype(element)>>, 4 * launch.multiprocessors,
                        kMergeThreads, 0, launch, p, s, Divisor(p.out.width / 8));
  });
}

}  // namespace jsa::cuda::gathered
