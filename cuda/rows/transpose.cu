// Lists by key from lists by query, by one stable radix sort over many matrices. XLA sorts a batch
// with one thread block for each matrix, which takes longer than the attention itself.
#include <cub/device/device_radix_sort.cuh>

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

// `keys` and `entries` may be the results' own memory.
__global__ void entries_kernel(const __grid_constant__ TransposeParams p, Section s,
                               const uint32_t* keys, const int32_t* entries) {
  if (thread_index() >= s.matrices * s.entries.value()) return;
  const int index = thread_index(), entry = entries[index];
  const bool is_padding = static_cast<int>(keys[index]) % s.block_rows == p.num_block_rows;
  const RowWalk<false> walk(p.lists, s.first_matrix + index / s.entries);
  const int64_t target = s.first_matrix * s.entries.value() + index;
  p.indices[target] = is_padding ? -1 : walk.block_row_near(entry);
  p.places[target] = walk.place_of(entry);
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
