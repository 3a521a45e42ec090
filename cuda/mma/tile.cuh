// Tiles in shared memory, filled by cp.async and multiplied by mma.sync.
#pragma once

#include "common/masking.h"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/mma.cuh"
#include "cuda/device/work.cuh"

namespace jsa::cuda::mma {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
// The smallest limit on a block's shared memory among the supported GPUs.
constexpr int kMaxSharedBytes = 99 * 1024;

// Row-major 16-bit elements. The 16-byte vectors of a row are swizzled against bank conflicts.
template <int kRows_, int kColumns_>
struct alignas(128) SharedTile {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kVectors = kColumns / 8;

  char bytes[2 * kRows * kColumns];

  // The byte offset before swizzling, whose pattern repeats every 8 rows and 64 columns.
  JSA_DEVICE static constexpr int offset(int row, int column) {
    return 2 * (row * kColumns + column);
  }

  JSA_DEVICE uint32_t address(int row, int vector) const {
    const int swizzle = kVectors >= 8 ? row % 8 : row / 2 % 4;
    return shared_address(bytes) + (row * kVectors + (vector ^ swizzle)) * 16;
  }

  // Loads 16 columns of a fragment's rows, as an MMA's A operand.
  JSA_DEVICE void load_left(uint32_t (&left)[4], int first_row, int fragment, int vector) const {
    load_matrices<false>(left,
                         address(first_row + 16 * fragment + lane() % 16, vector + lane() / 16));
  }
};

// Starts to copy rows of one head. What lies past the tensor's width, has no token or is excluded
// by `key_mask` becomes zero.
template <typename Tile>
JSA_DEVICE void start_load(Tile& tile, const Tensor& tensor, int batch, int first_place, int head,
                           const uint32_t* key_mask = nullptr) {
  constexpr int kRows = Tile::kRows, kVectors = Tile::kColumns / 8, kApart = kThreads / kVectors;
  const int own_row = threadIdx.x / kVectors, vector = threadIdx.x % kVectors;
  const uint16_t* const start = tensor.row<uint16_t>(batch, 0, head) + 8 * vector;
  int tokens[kRows / kApart];
  JSA_UNROLL
  for (int down = 0; down < kRows; down += kApart)
    tokens[down / kApart] = first_place + own_row + down;
  if (tensor.addresses) {
    JSA_UNROLL
    for (int& token : tokens) token = tensor.address(batch, token);
  }
  JSA_UNROLL
  for (int down = 0; down < kRows; down += kApart) {
    const unsigned token = tokens[down / kApart];
    const bool inside = token < static_cast<unsigned>(tensor.tokens) && 8 * vector < tensor.width &&
                        !is_excluded(key_mask, first_place + own_row + down);
    const void* source = inside ? at_token(start, tensor, token) : tensor.data;
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile.address(own_row + down, vector)),
        "l"(source), "r"(inside ? 16 : 0)
        : "memory");
  }
}

JSA_DEVICE void wait_for_loads() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Adds a 16 x 16 x 16 product to eight entries of a fragment.
template <typename T>
JSA_DEVICE void multiply_add_wide(float* sums, const uint32_t* a, const uint32_t (&b)[4]) {
  multiply_add<T>(sums, {a[0], a[1], a[2], a[3]}, b[0], b[1]);
  multiply_add<T>(sums + 4, {a[0], a[1], a[2], a[3]}, b[2], b[3]);
}

// result = a[first_row : first_row + 16 * kFragments] @ b.T, or with kAdds, +=
template <typename T, bool kAdds = false, int kFragments, typename A, typename B>
JSA_DEVICE void a_bt(float (&result)[kFragments][B::kRows / 2], const A& a, int first_row,
                     const B& b) {
  JSA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    if (!kAdds) clear(result[f]);
  }
  const unsigned at = lane();
  JSA_UNROLL
  for (int vector = 0; vector < A::kVectors; vector += 2) {
    const uint32_t top = b.address(at / 16 * 8 + at % 8, vector % 8 + at / 8 % 2);
    uint32_t left[kFragments][4], right[4];
    JSA_UNROLL
    for (int f = 0; f < kFragments; ++f) a.load_left(left[f], first_row, f, vector);
    JSA_UNROLL
    for (int row = 0; row < B::kRows; row += 16) {
      load_matrices<false>(right, top + B::offset(row, vector / 8 * 64));
      JSA_UNROLL
      for (int f = 0; f < kFragments; ++f)
        multiply_add_wide<T>(result[f] + row / 2, left[f], right);
    }
  }
}

// sums += a @ b[:, b_column : b_column + 2 * kSize], with `a` packed in registers.
template <typename T, int kFragments, int kSize, typename B>
JSA_DEVICE void add_a_b(float (&sums)[kFragments][kSize],
                        const uint32_t (&a)[kFragments][B::kRows / 4], const B& b,
                        int b_column = 0) {
  uint32_t right[4];
  const unsigned at = lane();
  JSA_UNROLL
  for (int row = 0; row < B::kRows; row += 16) {
    JSA_UNROLL
    for (int column = 0; column < 2 * kSize; column += 16) {
      const uint32_t top = b.address(at % 16, (b_column + column % 64) / 8 + at / 16);
      load_matrices<true>(right, top + B::offset(row, column / 64 * 64));
      JSA_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        multiply_add_wide<T>(sums[f] + column / 2, a[f] + row / 4, right);
      }
    }
  }
}

// Runs `compute(step, stage)` on each step, after `load(step, stage)`. With two stages, a step's
// loads overlap the step before. On return, shared memory is free.
template <int kStages, typename Walk, typename Load, typename Compute>
JSA_DEVICE void stream_steps(Walk walk, Load load, Compute compute) {
  Step step, ahead;
  bool more = walk.next(ahead);
  if (more) load(ahead, 0);
  for (int stage = 0; more; stage = (stage + 1) % kStages) {
    step = ahead;
    more = walk.next(ahead);
    wait_for_loads();
    if (kStages == 2 && more) load(ahead, 1 - stage);
    compute(step, stage);
    if (kStages == 1 && more) {
      __syncthreads();
      load(ahead, 0);
    }
  }
  wait_for_loads();
}

template <typename Storage>
JSA_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  static_assert(sizeof(Storage) >= kWarps * kStoreStagingBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

// The epilogue's staging memory. It reuses the tiles, so the main loop must be over.
template <typename Storage>
JSA_DEVICE char* staging(Storage& shared) {
  return reinterpret_cast<char*>(&shared) + warp() * kStoreStagingBytes;
}

}  // namespace jsa::cuda::mma
