// The packed product where few entries are kept. Expanding a row costs the same at any density;
// here a warp visits its nonzeros only, and looks up the vectors' entries in shared memory.
#include "cuda/packed/types.cuh"

namespace jsa::cuda::packed {
namespace {

constexpr int kWarps = 16;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostRows = 256;  // of a block
// A lane walks this many words of 32 bits at once. They lie 32 words apart.
constexpr int kWords = 4;
constexpr int kChunkWords = kChunk / 32;
constexpr int kPanel = kWords * 32 * 32;  // the columns that a warp covers at once

// All vectors' entries in one column. It is at least as wide as a shared-memory bank.
template <typename T, int kVectors>
using Entry = Vector<std::conditional_t<kVectors == 1, float, T>, kVectors>;

template <typename T, int kVectors>
JSA_DEVICE float to_float(const Vector<T, kVectors>& entry, int vector) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // one instruction, where a cast takes two
    uint32_t pair;
    memcpy(&pair, entry.value + vector / 2 * 2, sizeof(pair));
    return __uint_as_float(vector % 2 ? pair & 0xFFFF0000 : pair << 16);
  } else {
    return entry.value[vector];
  }
}

// A slot for each bit of a word, after slot 0, which holds zeros for a word with no bits left.
constexpr int kSlots = 1 + 32;

// The lane is the innermost axis of `x`, so look-ups have no bank conflicts.
template <typename T, int kVectors>
struct Shared {
  Entry<T, kVectors> x[kWords][kSlots][32];
  float sums[kMostRows][kVectors];
};

template <typename T, int kVectors>
JSA_DEVICE void stage_vectors(Shared<T, kVectors>& shared, const PackedParams& p, int batch,
                              int first_vector, int first_column) {
  constexpr int kPerLoad = 16 / sizeof(T);
  for (int load = warp(); load < kWords * 32 / kPerLoad; load += kWarps) {
    const int word = load / (32 / kPerLoad), bit = load % (32 / kPerLoad) * kPerLoad;
    const int column = first_column + (32 * word + lane()) * 32 + bit;
    Vector<T, kPerLoad> loaded[kVectors] = {};
    JSA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (first_vector + v >= p.vectors || column >= p.columns) continue;
      loaded[v] = *reinterpret_cast<const Vector<T, kPerLoad>*>(
          p.vector<T>(batch, first_vector + v) + column);
    }
    JSA_UNROLL
    for (int i = 0; i < kPerLoad; ++i) {
      Entry<T, kVectors> entry;
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) entry.value[v] = loaded[v].value[i];
      shared.x[word][1 + bit + i][lane()] = entry;
    }
    if (bit == 0) shared.x[word][0][lane()] = {};
  }
}

// A lane's words of one row's bitmap, in one panel.
struct Words {
  uint32_t bits[kWords] = {}, offsets[kWords] = {};  // the offsets are of the words' chunks

  JSA_DEVICE Words(const PackedMatrix& m, int row, bool exists, int first_column) {
    const uint32_t first = first_column / 32 + lane();
    const int left = exists ? 2 * m.words - first : 0;
    const uint32_t* const word = opaque(reinterpret_cast<const uint32_t*>(m.row(row)) + first);
    const int32_t* const offset = opaque(m.offsets + int64_t{row} * m.chunks + first / kChunkWords);
    JSA_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (32 * i >= left) continue;
      bits[i] = __ldg(word + 32 * i), offsets[i] = __ldg(offset + 32 * i / kChunkWords);
    }
  }

  // Where each word's nonzeros end, clamped so that corrupt offsets stay inside the matrix.
  JSA_DEVICE void find_ends(uint32_t (&ends)[kWords], int capacity) const {
    // A prefix sum over a chunk's lanes, with a byte for each word. A byte of the inclusive sum may
    // carry, but none of the exclusive sum does.
    uint32_t counts = 0;
    JSA_UNROLL
    for (int i = 0; i < kWords; ++i) counts += __popc(bits[i]) << 8 * i;
    uint32_t sums = counts;
    JSA_UNROLL
    for (int distance = 1; distance < kChunkWords; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, sums, distance, kChunkWords);
      if (lane() % kChunkWords >= distance) sums += earlier;
    }
    JSA_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const uint32_t count = counts >> 8 * i & 0xFF, before = (sums - counts) >> 8 * i & 0xFF;
      ends[i] = lesser(offsets[i] + before, capacity - count) + count;
    }
  }
};

// `column` is the lane's first slot, in shared memory.
template <typename T, typename V, int kVectors>
JSA_DEVICE float multiply_row(Words words, uint32_t column, const V* nonzeros, int capacity) {
  using Slot = Entry<T, kVectors>[32];
  const Slot* const slots = static_cast<const Slot*>(__cvta_shared_to_generic(column));
  uint32_t ends[kWords];
  words.find_ends(ends, capacity);
  const V* end[kWords];
  JSA_UNROLL
  for (int i = 0; i < kWords; ++i) end[i] = opaque(nonzeros + ends[i]);

  constexpr int kTurns = 2;
  float sums[kVectors] = {};
  JSA_UNROLL
  for (int turn = 0; turn < 32; turn += kTurns) {
    V weights[kTurns * kWords];
    Entry<T, kVectors> entries[kTurns * kWords];
    JSA_UNROLL
    for (int step = 0; step < kTurns * kWords; ++step) {
      const int word = step % kWords;
      uint32_t& bits = words.bits[word];
      weights[step] = bits ? __ldg(end[word] - (1 + turn + step / kWords)) : V{};
      int highest;  // the highest set bit, or -1 if there is none
      asm("bfind.u32 %0, %1;" : "=r"(highest) : "r"(bits));
      entries[step] = slots[kSlots * word + 1 + highest][0];
      bits &= ~__funnelshift_l(0u, 1u, highest);
    }
    JSA_UNROLL
    for (int step = 0; step < kTurns * kWords; ++step) {
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] += float(weights[step]) * to_float(entries[step], v);
      }
    }
    if (!__any_sync(kAllLanes, words.bits[0] | words.bits[1] | words.bits[2] | words.bits[3]))
      break;
  }

  const int own = lane();
  // Lane v ends up with the sum for vector v: each early step also halves the sums that it holds.
  JSA_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= kVectors) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], distance);
    JSA_UNROLL
    for (int v = 0; v + distance < kVectors; v += 2 * distance) {
      const float kept = own & distance ? sums[v + distance] : sums[v];
      const float given = own & distance ? sums[v] : sums[v + distance];
      sums[v] = kept + __shfl_xor_sync(kAllLanes, given, distance);
    }
  }
  return sums[0];
}

template <typename T, typename V, int kVectors>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerMultiprocessor)
    very_sparse_kernel(const __grid_constant__ PackedParams p, int rows_per_block) {
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Shared<T, kVectors>*>(memory);
  const int vector_blocks = ceil_div(p.vectors, kVectors);
  const int row_blocks = ceil_div(p.rows, rows_per_block);
  const int first_vector = blockIdx.x % vector_blocks * kVectors;
  const int first_row = blockIdx.x / vector_blocks % row_blocks * rows_per_block;
  const int batch = blockIdx.x / vector_blocks / row_blocks;
  const int rows = lesser(rows_per_block, p.rows - first_row), own = warp();
  const PackedMatrix matrix = p.matrix(batch);
  const V* const nonzeros = opaque(static_cast<const V*>(p.nonzeros) + matrix.first_nonzero);
  const uint32_t column = opaque(shared_address(&shared.x[0][0][lane()]));

  for (int i = threadIdx.x; i < rows * kVectors; i += blockDim.x) {
    shared.sums[i / kVectors][i % kVectors] = 0;
  }
  for (int panel = 0; panel < ceil_div<int64_t>(p.columns, kPanel); ++panel) {
    Words ahead(matrix, first_row + own, own < rows, panel * kPanel);
    stage_vectors(shared, p, batch, first_vector, panel * kPanel);
    __syncthreads();
    JSA_LOOP
    for (int row = own; row < rows; row += kWarps) {
      const Words words = ahead;
      ahead = Words(matrix, first_row + row + kWarps, row + kWarps < rows, panel * kPanel);
      const float sum = multiply_row<T, V, kVectors>(words, column, nonzeros, matrix.capacity);
      if (lane() < kVectors) shared.sums[row][lane()] += sum;
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < lesser(kVectors, p.vectors - first_vector) * rows;
       i += blockDim.x) {
    p.result_row<ResultOf<T, V>>(batch, first_vector + i / rows)[first_row + i % rows] =
        ResultOf<T, V>(shared.sums[i % rows][i / rows]);
  }
}

template <typename T, typename V, int kVectors>
cudaError_t launch_product(const PackedParams& p, const Launch& launch) {
  const int64_t passes = int64_t{p.batch} * ceil_div(p.vectors, kVectors);
  const int64_t even_rows =
      ceil_div<int64_t>(passes * p.rows, launch.multiprocessors * kBlocksPerMultiprocessor);
  const int rows = lesser<int64_t>(greater<int64_t>(even_rows, kWarps), kMostRows);
  const int64_t blocks = passes * ceil_div(p.rows, rows);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  return start_kernel(kListed<very_sparse_kernel<T, V, kVectors>>, blocks, 32 * kWarps,
                      sizeof(Shared<T, kVectors>), launch, p, rows);
}

}  // namespace

bool is_very_sparse(const PackedParams& p) {
  // Measured on an H200: above these densities, expanding is as fast.
  const double for_one = p.stored == Stored::kInt8 ? 0.55 : 0.45;
  const double limit = p.vectors == 1 ? for_one : p.vectors == 2 ? 0.35 : p.vectors <= 4 ? 0.25 : 0;
  // A panel that is partly empty takes as long as a full one.
  const double used = p.columns / (double{kPanel} * ceil_div<int64_t>(p.columns, kPanel));
  return p.first.capacity >= 32 && used >= 0.5 &&
         p.first.capacity <= limit * used * p.rows * p.columns;
}

cudaError_t very_sparse_product(const PackedParams& p, const Launch& launch) {
  return with_types(p, [&](auto vector, auto stored) {
    using T = decltype(vector);
    using V = decltype(stored);
    return p.vectors == 1   ? launch_product<T, V, 1>(p, launch)
           : p.vectors == 2 ? launch_product<T, V, 2>(p, launch)
                            : launch_product<T, V, 4>(p, launch);
  });
}

}  // namespace jsa::cuda::packed
