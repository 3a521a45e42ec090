// Lists by key from lists by query, by a stable sort: a counting sort for each small matrix, or one
// radix sort over many. XLA's own sort of a batch takes longer than the attention itself.
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "common/masking.h"
#include "common/row_walk.h"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::rows {
namespace {

constexpr int kThreads = 256;

// Matrices that are sorted together. An entry's sort key is its matrix, then its block row in the
// transpose, with one more block row for padding. So entries move only within their own matrix.
struct Section {
  int64_t first_matrix;
  int matrices;
  Divisor entries, block_rows;
};

__device__ unsigned thread_index() { return blockIdx.x * kThreads + threadIdx.x; }

__global__ void keys_kernel(const __grid_constant__ TransposeParams p, Section s, uint32_t* keys,
                            int32_t* entries) {
  if (thread_index() >= s.matrices * s.entries.value()) return;
  const int index = thread_index(), matrix = index / s.entries, entry = index % s.entries;
  const RowWalk<false> walk(p.lists, s.first_matrix + matrix);
  keys[index] = matrix * s.block_rows.value() + walk.block_column(entry, p.num_block_rows);
  entries[index] = entry;
}

__global__ void offsets_kernel(const __grid_constant__ TransposeParams p, Section s,
                               const uint32_t* keys) {
  if (thread_index() >= s.matrices * s.block_rows.value()) return;
  const int key = thread_index();
  keys += key / s.block_rows * s.entries.value();
  int below = 0;
  for (int above = s.entries.value(); below < above;) {
    const int middle = below + (above - below) / 2;
    keys[middle] < key ? below = middle + 1 : above = middle;
  }
  p.offsets[s.first_matrix * s.block_rows.value() + key] = below;
}

__device__ void store_entry(const TransposeParams& p, const RowWalk<false>& walk, int entry,
                            int block_row, int64_t target) {
  p.indices[target] = block_row == p.num_block_rows ? -1 : walk.block_row_near(entry);
  p.places[target] = walk.place_of(entry);
}

// `keys` and `entries` may be the results' own memory.
__global__ void entries_kernel(const __grid_constant__ TransposeParams p, Section s,
                               const uint32_t* keys, const int32_t* entries) {
  if (thread_index() >= s.matrices * s.entries.value()) return;
  const int index = thread_index(), entry = entries[index];
  const RowWalk<false> walk(p.lists, s.first_matrix + index / s.entries);
  store_entry(p, walk, entry, static_cast<int>(keys[index]) % s.block_rows,
              s.first_matrix * s.entries.value() + index);
}

// A radix sort's launches take about as long as one block takes for this many entries.
constexpr int kMostEntriesCounted = 8192;
constexpr int kCountingWarps = 16, kCountingThreads = 32 * kCountingWarps;

// A thread block sorts one matrix. Each warp has a stretch of the entries, and its own counter for
// each block row of the transpose, which then becomes the place of its next entry there.
__global__ void __launch_bounds__(kCountingThreads)
    counting_sort_kernel(const __grid_constant__ TransposeParams p) {
  using Scan = cub::BlockScan<int, kCountingThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scanning;
  extern __shared__ int counters[];
  const int entries = p.lists.num_entries, block_rows = p.num_block_rows + 1;
  const int64_t matrix = blockIdx.x;
  const RowWalk<false> walk(p.lists, matrix);
  const int stretch = ceil_div(entries, kCountingWarps);
  const int begin = warp() * stretch, end = lesser(begin + stretch, entries);
  int* const own = counters + warp() * block_rows;

  for (int i = lane(); i < block_rows; i += 32) own[i] = 0;
  __syncwarp();
  _Pragma("unroll 4")
  for (int entry = begin + lane(); entry < end; entry += 32)
    atomicAdd(own + walk.block_column(entry, p.num_block_rows), 1);
  __syncthreads();

  for (int first = 0, before = 0; first < block_rows; first += kCountingThreads) {
    const int block_row = first + threadIdx.x, warps = block_row < block_rows ? kCountingWarps : 0;
    int count = 0, start, total;
    for (int w = 0; w < warps; ++w) count += counters[w * block_rows + block_row];
    Scan(scanning).ExclusiveSum(count, start, total);
    start += before, before += total;
    if (warps) p.offsets[matrix * block_rows + block_row] = start;
    for (int w = 0; w < warps; ++w) {
      int& counter = counters[w * block_rows + block_row];
      start += counter, counter = start - counter;
    }
    __syncthreads();
  }

  const auto block_row_of = [&](int entry) {
    return entry < end ? walk.block_column(entry, p.num_block_rows) : -1;
  };
  for (int entry = begin + lane(), next = block_row_of(entry); entry - lane() < end; entry += 32) {
    const int block_row = next;
    next = block_row_of(entry + 32);
    const uint32_t peers = __match_any_sync(kAllLanes, block_row);
    const int place = entry < end ? own[block_row] + __popc(peers & low_bits(lane())) : 0;
    __syncwarp();
    if (entry < end && peers >> lane() == 1) own[block_row] = place + 1;
    __syncwarp();
    if (entry < end) store_entry(p, walk, entry, block_row, matrix * entries + place);
  }
}

}  // namespace

// CUB's kernels have no public names, so this loads them by running them. Short and long inputs use
// different ones.
cudaError_t load_sort() {
  constexpr int kLong = 1 << 16;
  constexpr size_t kRoom = 1 << 20, kBytes = 4 * kLong * sizeof(uint32_t) + kRoom;
  uint32_t* words;
  JSA_RETURN_IF_ERROR(cudaMalloc(&words, kBytes));
  cudaError_t status = cudaMemset(words, 0, kBytes);
  for (const int count : {2, kLong}) {
    cub::DoubleBuffer keys(words, words + kLong);
    cub::DoubleBuffer values(reinterpret_cast<int32_t*>(words + 2 * kLong),
                             reinterpret_cast<int32_t*>(words + 3 * kLong));
    size_t room = kRoom;
    if (status == cudaSuccess)
      status = cub::DeviceRadixSort::SortPairs(words + 4 * kLong, room, keys, values, count);
  }
  cudaFree(words);
  return status;
}

cudaError_t transpose(const TransposeParams& p, const Launch& launch, void* scratch,
                      size_t scratch_bytes) {
  const int entries = p.lists.num_entries, block_rows = p.num_block_rows + 1;
  const int64_t counter_bytes = int64_t{block_rows} * kCountingWarps * sizeof(int);
  if (entries <= kMostEntriesCounted && counter_bytes <= launch.shared_limit(0)) {
    return start_kernel(kListed<counting_sort_kernel>, p.matrices, kCountingThreads, counter_bytes,
                        launch, p);
  }
  const int64_t per_section = lesser<int64_t>(p.matrices, INT32_MAX / greater(entries, block_rows));
  const size_t array_bytes = ceil_div<size_t>(per_section * entries * 4, 256) * 256;
  if (scratch_bytes <= 2 * array_bytes) return cudaErrorInvalidValue;
  char* const spare = static_cast<char*>(scratch);
  const auto over = [&](auto kernel, int count, auto... arguments) {
    return start_kernel(kernel, ceil_div<int64_t>(count, kThreads), kThreads, 0, launch, p,
                        arguments...);
  };

  for (int64_t first = 0; first < p.matrices; first += per_section) {
    const int matrices = lesser(per_section, p.matrices - first), count = matrices * entries;
    const Section s{first, matrices, Divisor(entries), Divisor(block_rows)};
    cub::DoubleBuffer keys(reinterpret_cast<uint32_t*>(p.indices + first * entries),
                           reinterpret_cast<uint32_t*>(spare));
    cub::DoubleBuffer values(p.places + first * entries,
                             reinterpret_cast<int32_t*>(spare + array_bytes));
    JSA_RETURN_IF_ERROR(over(kListed<keys_kernel>, count, s, keys.Current(), values.Current()));
    size_t room = scratch_bytes - 2 * array_bytes;  // CUB fails if this is too small.
    const int key_bits = 32 - __builtin_clz(matrices * block_rows - 1);
    JSA_RETURN_IF_ERROR(cub::DeviceRadixSort::SortPairs(spare + 2 * array_bytes, room, keys, values,
                                                        count, 0, key_bits, launch.stream));
    JSA_RETURN_IF_ERROR(over(kListed<offsets_kernel>, matrices * block_rows, s, keys.Current()));
    JSA_RETURN_IF_ERROR(over(kListed<entries_kernel>, count, s, keys.Current(), values.Current()));
  }
  return cudaSuccess;
}

}  // namespace jsa::cuda::rows
