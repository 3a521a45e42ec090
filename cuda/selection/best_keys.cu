// Picks each query's best keys: a radix select finds the lowest rank that is taken, and the keys at
// or above it are then written in order of their indices.
#include "cuda/selection/chunk.cuh"

namespace jsa::cuda::selection {
namespace {

// A thread for each value of a rank's byte.
constexpr int kThreads = 256, kWarps = kThreads / 32;

template <typename Rank>
struct Threshold {
  Rank rank;
  int ties;  // how many keys of just that rank are taken
};

// One step of the radix select, which every warp repeats: fixes the threshold's byte at `shift`.
// `counts` is that byte's histogram, over the ranks whose higher bytes match the threshold's.
template <typename Rank>
JSA_DEVICE void narrow(Threshold<Rank>& threshold, const int (&counts)[kThreads], int shift) {
  const int* const own = counts + 8 * lane();
  int in_lane = 0;
  JSA_UNROLL
  for (int i = 0; i < 8; ++i) in_lane += own[i];
  int from_lane = in_lane;
  JSA_UNROLL
  for (int apart = 1; apart < 32; apart *= 2) {
    const int further = __shfl_sync(kAllLanes, from_lane, lane() + apart);
    if (lane() + apart < 32) from_lane += further;
  }
  int byte = 7, ties = threshold.ties - (from_lane - in_lane);
  while (byte > 0 && ties > own[byte]) ties -= own[byte--];
  const int holder = __popc(__ballot_sync(kAllLanes, from_lane >= threshold.ties)) - 1;
  threshold.rank |= Rank(8 * holder + __shfl_sync(kAllLanes, byte, holder)) << shift;
  threshold.ties = __shfl_sync(kAllLanes, ties, holder);
}

template <typename Rank>
__global__ void __launch_bounds__(kThreads)
    best_keys_kernel(const __grid_constant__ SelectionParams p, const Chunk chunk) {
  __shared__ int counts[sizeof(Rank)][kThreads], above[kWarps], equal[kWarps];
  const QueryTile tile = chunk.tile(blockIdx.y);
  const int query = tile.first_query + blockIdx.x;
  if (query >= p.query.tokens) return;
  const QueryMasking kept = QueryMasking::of(p, tile, blockIdx.x);
  const int length = greater(kept.end - kept.begin, 0);
  const Rank* const ranks = static_cast<Rank*>(chunk.ranks) + kept.begin +
                            (int64_t{blockIdx.y} * chunk.height + blockIdx.x) * p.key.tokens;

  for (auto& of_byte : counts) of_byte[threadIdx.x] = 0;
  __syncthreads();
  Threshold<Rank> threshold{0, p.chosen.columns};
  for (int byte = sizeof(Rank) - 1; byte >= 0 && length > p.chosen.columns; --byte) {
    _Pragma("unroll 8")
    for (int i = threadIdx.x; i < length; i += kThreads) {
      const Rank rest = (__ldg(ranks + i) ^ threshold.rank) >> 8 * byte;
      if (rest < kThreads) atomicAdd(&counts[byte][rest], 1);
    }
    __syncthreads();
    narrow(threshold, counts[byte], 8 * byte);
  }
  if (threshold.rank == 0) threshold.ties = 0;  // Rank 0 marks dropped keys.

  // Each warp takes a stretch of the keys: first to count them, and then to write them.
  const int own = warp(), stretch = ceil_div(length, kThreads) * 32, first = own * stretch;
  const auto sweep = [&](int& num_above, int& num_equal, int32_t* chosen) {
    _Pragma("unroll 4")
    for (int i = first + lane(); i < first + stretch; i += 32) {
      const Rank rank = i < length ? __ldg(ranks + i) : 0;
      const unsigned are_above = __ballot_sync(kAllLanes, rank > threshold.rank);
      const unsigned are_equal = __ballot_sync(kAllLanes, rank == threshold.rank);
      const unsigned before = (1u << lane()) - 1;
      const int ties = num_equal + __popc(are_equal & before);
      if (chosen && (rank > threshold.rank || (rank == threshold.rank && ties < threshold.ties)))
        chosen[num_above + __popc(are_above & before) + lesser(ties, threshold.ties)] =
            kept.begin + i;
      num_above += __popc(are_above), num_equal += __popc(are_equal);
    }
  };
  int num_above = 0, num_equal = 0, total = threshold.ties;
  sweep(num_above, num_equal, nullptr);
  if (lane() == 0) above[own] = num_above, equal[own] = num_equal;
  __syncthreads();
  num_above = num_equal = 0;
  for (int w = 0; w < kWarps; total += above[w++]) {
    if (w < own) num_above += above[w], num_equal += equal[w];
  }
  int32_t* const chosen =
      p.chosen.of<int32_t>(tile.batch, tile.key_head) + p.chosen.index(query, 0);
  sweep(num_above, num_equal, chosen);
  for (int i = total + threadIdx.x; i < p.chosen.columns; i += kThreads) chosen[i] = -1;
}

}  // namespace

cudaError_t select_keys(const SelectionParams& p, Ranker* rank, const Launch& launch) {
  void* const scratch = launch.scratch.data;
  const int height = lesser(p.query.tokens, most_height(p.dtype));
  const int tiles_per_head = ceil_div(p.query.tokens, height);
  const int64_t tiles = int64_t{p.batch} * p.key.heads * tiles_per_head;
  const int64_t tile_bytes = height * greater(element_bytes(p.dtype), 4);
  const int64_t numbers = int64_t{p.key.tokens} + 2 * (p.query.heads / p.key.heads);
  const int at_once = lesser<int64_t>(launch.scratch.bytes / (tile_bytes * numbers), 65535);
  if (at_once == 0 || tiles > INT32_MAX - at_once) return cudaErrorInvalidValue;
  void* const softmax = static_cast<char*>(scratch) + at_once * tile_bytes * p.key.tokens;
  for (int first = 0; first < tiles; first += at_once) {
    const int count = lesser<int>(at_once, tiles - first);
    const Chunk chunk{first,   count,  height, Divisor(tiles_per_head), Divisor(p.key.heads),
                      scratch, softmax};
    JSA_RETURN_IF_ERROR(rank(p, chunk, launch));
    const auto& kernel = p.dtype == DType::kFloat64 ? kListed<best_keys_kernel<uint64_t>>
                                                    : kListed<best_keys_kernel<uint32_t>>;
    JSA_RETURN_IF_ERROR(start_kernel(kernel, dim3(height, count), kThreads, 0, launch, p, chunk));
  }
  return cudaSuccess;
}

}  // namespace jsa::cuda::selection
