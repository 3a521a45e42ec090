// The packed product. A block streams its rows, and up to 64 vectors, through two stages of
// shared memory, and expands each row once for all those vectors. Two warps share each chunk of a
// tile of rows. The warps of a tile add up their sums at the end, in a fixed order.
#include "cuda/packed/multipliers.cuh"
#include "cuda/packed/row_loader.cuh"

namespace jsa::cuda::packed {
namespace {

constexpr int kMostWarps = 16;
constexpr int kStages = 2;  // A third gains under 5%: the warps are bound by instructions.
constexpr int kSumStride = kTileRows + 4;  // spreads a fragment over all banks

// A block has `tiles` of rows, and takes `chunks` of each in one step.
struct Partition {
  int tiles, chunks, row_blocks, vector_blocks;

  JSA_INLINE int warps() const { return 2 * tiles * chunks; }
};

// A stage holds each of a step's chunks of the vectors, and then eight rows for each warp.
template <typename Multiplier>
struct Stages {
  using Row = StagedRow<typename Multiplier::V>;
  static constexpr int kVectorBytes =
      Multiplier::kVectors * kChunk * sizeof(typename Multiplier::T);

  static JSA_INLINE int bytes(const Partition& s) {
    return s.chunks * kVectorBytes + s.warps() * 8 * sizeof(Row);
  }

  // The warps' sums take the stages' place at the end.
  static int all_bytes(const Partition& s) {
    return greater<int>(kStages * bytes(s),
                        s.warps() * Multiplier::kVectors * kSumStride * sizeof(float));
  }
};

template <typename Multiplier>
__global__ void __launch_bounds__(32 * kMostWarps)
    product_kernel(const __grid_constant__ PackedParams p, const __grid_constant__ Partition s) {
  using T = typename Multiplier::T;
  using V = typename Multiplier::V;
  using Row = StagedRow<V>;
  using Chunk = VectorChunk<T>;
  constexpr int kVectors = Multiplier::kVectors;
  extern __shared__ __align__(128) char shared[];
  // Vectors vary fastest, so that their passes over the same rows meet in L2.
  const int first_vector = blockIdx.x % s.vector_blocks * kVectors;
  const int row_block = blockIdx.x / s.vector_blocks % s.row_blocks;
  const int batch = blockIdx.x / s.vector_blocks / s.row_blocks;
  const int vectors = lesser(kVectors, p.vectors - first_vector);
  const int own = warp(), own_lane = threadIdx.x % 32;
  const int half = own % 2, chunk = own / 2 % s.chunks, tile = own / 2 / s.chunks;
  const int first_row = (row_block * s.tiles + tile) * kTileRows;
  const int steps = ceil_div(p.first.chunks, s.chunks), stage_bytes = Stages<Multiplier>::bytes(s);
  const uint32_t x = shared_address(shared) + chunk * Stages<Multiplier>::kVectorBytes;
  const uint32_t row = shared_address(shared) + s.chunks * Stages<Multiplier>::kVectorBytes +
                       (own / 2 * kTileRows + own_lane / 4) * sizeof(Row);

  RowLoader<V> loader(p, batch, first_row + 8 * half + own_lane / 4, chunk, s.chunks);
  const T* const own_vector = p.vector<T>(batch, first_vector + 2 * tile + half);
  const auto start_step = [&](int step, int stage) {
    if (step < steps) {
      JSA_UNROLL
      for (int turn = 0; turn < Chunk::kUnits; turn += 32) {
        const int unit = turn + own_lane;
        const uint32_t column = (step * s.chunks + chunk) * kChunk + unit * Chunk::kPerUnit;
        const T* source = own_vector + column;
        uint32_t target = Chunk{x + stage * stage_bytes}.address(2 * tile + half, unit);
        JSA_LOOP
        for (int v = 2 * tile + half; v < vectors; v += 2 * s.tiles) {
          start_copy_or_clear(target, source, 0, column < p.columns);
          source += int64_t{2 * s.tiles} * p.columns, target += 2 * s.tiles * kChunk * sizeof(T);
        }
      }
      loader.start_next(row + stage * stage_bytes + 8 * half * sizeof(Row));
    }
    commit_copies();
  };

  Multiplier multiplier;
  JSA_LOOP
  for (int step = 0; step < kStages - 1; ++step) start_step(step, step);
  JSA_LOOP
  for (int step = 0, stage = 0; step < steps; ++step) {
    wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    start_step(step + kStages - 1, stage ? stage - 1 : kStages - 1);
    const Row* const rows =
        static_cast<const Row*>(__cvta_shared_to_generic(row + stage * stage_bytes));
    const int word = own_lane % 4;
    multiplier.add({rows[0].words[word].value[half], rows[8].words[word].value[half]},
                   Chunk{x + stage * stage_bytes}, word * kWordBits + half * kLaneColumns,
                   own_lane);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  using Result = ResultOf<T, V>;
  const auto sums = reinterpret_cast<float (*)[kVectors][kSumStride]>(shared) + 2 * s.chunks * tile;
  __syncthreads();
  multiplier.finish([&](int v, int r, float sum) { sums[2 * chunk + half][v][r] = sum; });
  __syncthreads();
  const int r = own_lane % kTileRows;
  if (first_row + r >= p.rows) return;
  for (int v = 2 * (2 * chunk + half) + own_lane / kTileRows; v < vectors; v += 4 * s.chunks) {
    float sum = 0;
    JSA_LOOP
    for (int n = 0; n < 2 * s.chunks; n += 2) sum += sums[n][v][r] + sums[n + 1][v][r];
    p.result_row<Result>(batch, first_vector + v)[first_row + r] = Result(sum);
  }
}

// Blocks should fill whole waves. More tiles load the vectors less often, and more chunks keep a
// small matrix's few blocks busy.
template <typename Multiplier>
Partition choose_partition(const PackedParams& p, const Launch& launch) {
  Partition s{0, 0, 0, ceil_div(p.vectors, Multiplier::kVectors)}, best{};
  int64_t least = INT64_MAX;
  for (s.tiles = 1; 2 * s.tiles <= kMostWarps; ++s.tiles) {
    s.row_blocks = ceil_div(p.rows, s.tiles * kTileRows);
    const int64_t blocks = int64_t{p.batch} * s.row_blocks * s.vector_blocks;
    const int64_t waves = ceil_div<int64_t>(blocks, launch.multiprocessors);
    for (s.chunks = 1; s.warps() <= kMostWarps; ++s.chunks) {
      if (Stages<Multiplier>::all_bytes(s) > launch.most_shared_bytes) break;
      // Starting takes about two steps, and a step's latency is worth about eight warps' work.
      const int64_t time = waves * (ceil_div(p.first.chunks, s.chunks) + 2) * (s.warps() + 8);
      if (time < least) least = time, best = s;
    }
  }
  return best;
}

template <typename Multiplier>
cudaError_t launch_product(const PackedParams& p, const Launch& launch) {
  const Partition s = choose_partition<Multiplier>(p, launch);
  const int64_t blocks = int64_t{p.batch} * s.row_blocks * s.vector_blocks;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  return start_kernel(kListed<product_kernel<Multiplier>>, blocks, 32 * s.warps(),
                      Stages<Multiplier>::all_bytes(s), launch, p, s);
}

template <typename T, typename V>
cudaError_t launch_for(const PackedParams& p, const Launch& launch) {
  if constexpr (std::is_same_v<T, float>) {
    return p.vectors == 1 ? launch_product<InFloat<V, 1>>(p, launch)
                          : launch_product<InFloat<V, 8>>(p, launch);
  } else {
    return p.vectors <= 8    ? launch_product<OnTensorCores<T, V, 8>>(p, launch)
           : p.vectors <= 16 ? launch_product<OnTensorCores<T, V, 16>>(p, launch)
           : p.vectors <= 32 ? launch_product<OnTensorCores<T, V, 32>>(p, launch)
                             : launch_product<OnTensorCores<T, V, 64>>(p, launch);
  }
}

}  // namespace

cudaError_t product(const PackedParams& p, const Launch& launch) {
  if (is_very_sparse(p)) return very_sparse_product(p, launch);
  return with_types(p, [&](auto vector, auto stored) {
    return launch_for<decltype(vector), decltype(stored)>(p, launch);
  });
}

}  // namespace jsa::cuda::packed
