// The packed product. A warp keeps one chunk of the vectors in registers, and streams that chunk of
// several groups of rows through its own shared memory. The warps of a block take different
// chunks, and add up their sums at the end, in a fixed order.
#include "cuda/packed/types.cuh"
#include "cuda/packed/words.cuh"

namespace jsa::cuda::packed {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostGroups = 8;

// How rows, chunks and vectors are divided among blocks and warps.
struct Partition {
  int chunk_shift;  // 2^chunk_shift warps share the same rows
  int groups;       // of rows, for each warp
  int row_blocks, vector_blocks;

  JSA_INLINE int rows_per_block() const { return (kWarps >> chunk_shift) * groups * kGroupRows; }
};

// Two stages of float32 would not fit in every chip's shared memory.
template <typename V>
constexpr int kStagesFor = sizeof(V) == 4 ? 1 : 2;

// 16 spare bytes, since cp.async copies from the aligned address below a chunk's first nonzero.
template <typename V>
constexpr int kRowBytes = kChunk * sizeof(V) + 16;

template <typename V>
constexpr int kStagingBytes = kWarps * kStagesFor<V> * kGroupRows * kRowBytes<V>;

// A warp's steps: each of its chunks, and within that each of its groups.
struct Cursor {
  int chunk, group;

  JSA_DEVICE void advance(const Partition& s) {
    if (++group == s.groups) group = 0, chunk += 1 << s.chunk_shift;
  }
};

// Loads a warp's steps into shared memory. A step's offsets load one step before its nonzeros.
template <typename V>
class Stream {
  static constexpr int kStages = kStagesFor<V>;

 public:
  JSA_DEVICE Stream(const PackedParams& p, const Partition& partition, int batch, int first_row,
                    int first_chunk, uint32_t staging)
      : p_(p),
        partition_(partition),
        matrix_(p.matrix(batch)),
        whole_bytes_(p.all_nonzeros() * sizeof(V) / 16 * 16),
        own_row_(first_row + fragment_row(0)),
        staging_(staging + fragment_row(0) * kRowBytes<V>),
        ahead_{first_chunk, 0} {
    look_up();
    JSA_UNROLL
    for (int i = 1; i < kStages; ++i) start_next();
  }

  JSA_DEVICE Word<V> next() {
    __syncwarp();
    start_next();
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    const Staged step = staged_[0];
    const int count = __popc(step.bits.x) + __popc(step.bits.y), word = lane() % 4;
    const int before = __shfl_up_sync(kAllLanes, count, 1, 4), two = word ? before + count : count;
    const int earlier = __shfl_up_sync(kAllLanes, two, 2, 4);
    return {step.bits,
            step.address + uint32_t{sizeof(V)} * (two - count + (word >= 2 ? earlier : 0))};
  }

 private:
  struct Staged {
    uint2 bits;
    uint32_t address;  // of the row's first nonzero
  };

  JSA_DEVICE void look_up() {
    const int row = own_row_ + ahead_.group * kGroupRows, word = 4 * ahead_.chunk + lane() % 4;
    range_ = {}, bits_ = {};
    if (row < p_.rows && ahead_.chunk < matrix_.chunks) {
      range_ = matrix_.stored_range(row, ahead_.chunk);
      if (word < matrix_.words)
        bits_ = __ldg(reinterpret_cast<const uint2*>(matrix_.row(row)) + word);
    }
    ahead_.advance(partition_);
  }

  JSA_DEVICE void start_next() {
    const NonzeroRange range = matrix_.clamped(range_);
    const int64_t begin = (matrix_.first_nonzero + range.begin) * sizeof(V);
    const int skew = begin % 16, bytes = skew + (range.end - range.begin) * sizeof(V);
    const char* const source = static_cast<const char*>(p_.nonzeros) + (begin - skew);
    const uint32_t target = staging_ + stage_ * kGroupRows * kRowBytes<V>;
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    const int whole = lesser<int64_t>(bytes, whole_bytes_ - (begin - skew));
    JSA_LOOP
    for (int byte = lane() % 4 * 16; byte < whole; byte += 64) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + byte),
                   "l"(source + byte)
                   : "memory");
    }
    JSA_LOOP
    for (int byte = whole + lane() % 4; byte < bytes; byte += 4) {
      *static_cast<char*>(__cvta_shared_to_generic(target + byte)) = source[byte];
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    JSA_UNROLL
    for (int i = 1; i < kStages; ++i) staged_[i - 1] = staged_[i];
    staged_[kStages - 1] = {bits_, target + skew};
    look_up();
  }

  const PackedParams& p_;
  const Partition& partition_;
  const PackedMatrix matrix_;
  const int64_t whole_bytes_;  // the size of `nonzeros`, rounded down to a multiple of 16
  const int own_row_;
  const uint32_t staging_;
  Cursor ahead_;
  NonzeroRange range_;
  uint2 bits_;
  int stage_ = 0;
  Staged staged_[kStages] = {};
};

template <typename Multiplier>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerMultiprocessor)
    product_kernel(const __grid_constant__ PackedParams p,
                   const __grid_constant__ Partition partition) {
  using V = typename Multiplier::V;
  using Result = ResultOf<typename Multiplier::T, V>;
  extern __shared__ __align__(16) char shared[];
  // Vectors vary fastest, so that their passes over the same rows meet in L2.
  const int first_vector = blockIdx.x % partition.vector_blocks * Multiplier::kVectors;
  const int first_row =
      blockIdx.x / partition.vector_blocks % partition.row_blocks * partition.rows_per_block();
  const int batch = blockIdx.x / partition.vector_blocks / partition.row_blocks;
  const int vectors = lesser(Multiplier::kVectors, p.vectors - first_vector);
  const int per_group = vectors * kGroupRows, per_warp = partition.groups * per_group;
  float* const sums = reinterpret_cast<float*>(shared + kStagingBytes<V>);

  const int own = warp(), first_chunk = own & ((1 << partition.chunk_shift) - 1);
  Stream<V> stream(p, partition, batch,
                   first_row + (own >> partition.chunk_shift) * partition.groups * kGroupRows,
                   first_chunk, shared_address(shared) + own * (kStagingBytes<V> / kWarps));
  for (int i = lane(); i < per_warp; i += 32) sums[own * per_warp + i] = 0;
  for (int chunk = first_chunk; chunk < p.first.chunks; chunk += 1 << partition.chunk_shift) {
    Multiplier multiplier;
    multiplier.load(p, batch, first_vector, chunk);
    JSA_LOOP
    for (int group = 0; group < partition.groups; ++group) {
      multiplier.add_to(sums + own * per_warp + group * per_group, vectors, stream.next());
    }
  }
  __syncthreads();

  const int rows = lesser(partition.rows_per_block(), p.rows - first_row);
  for (int i = threadIdx.x; i < vectors * rows; i += blockDim.x) {
    const int vector = i / rows, row = i % rows, group = row / kGroupRows;
    const float* const partials =
        sums + (group / partition.groups << partition.chunk_shift) * per_warp +
        group % partition.groups * per_group + vector * kGroupRows + row % kGroupRows;
    float sum = 0;
    for (int n = 0; n < 1 << partition.chunk_shift; ++n) sum += partials[n * per_warp];
    p.result_row<Result>(batch, first_vector + vector)[first_row + row] = Result(sum);
  }
}

// More groups reload the vectors less often, but the blocks should fill whole waves.
Partition choose_partition(const PackedParams& p, int vectors_per_block, int blocks_at_once) {
  Partition s{0, 1, 0, ceil_div(p.vectors, vectors_per_block)}, best{};
  while (2 << s.chunk_shift <= lesser(p.first.chunks, kWarps)) ++s.chunk_shift;
  for (int64_t least = INT64_MAX; s.groups <= kMostGroups; ++s.groups) {
    s.row_blocks = ceil_div(p.rows, s.rows_per_block());
    const int64_t blocks = int64_t{p.batch} * s.row_blocks * s.vector_blocks;
    const int64_t time = ceil_div<int64_t>(blocks, blocks_at_once) * (s.groups + 1);
    if (time < least) least = time, best = s;
  }
  return best;
}

template <typename Multiplier>
cudaError_t launch_product(const PackedParams& p, const Launch& launch) {
  const Partition s =
      choose_partition(p, Multiplier::kVectors, launch.multiprocessors * kBlocksPerMultiprocessor);
  const int64_t blocks = int64_t{p.batch} * s.row_blocks * s.vector_blocks;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const int sums = kWarps * s.groups * lesser(Multiplier::kVectors, p.vectors) * kGroupRows;
  return start_kernel(kListed<product_kernel<Multiplier>>, blocks, 32 * kWarps,
                      kStagingBytes<typename Multiplier::V> + sums * sizeof(float), launch, p, s);
}

template <typename T, typename V>
cudaError_t launch_for(const PackedParams& p, const Launch& launch) {
  if constexpr (std::is_same_v<T, float>) {
    return p.vectors == 1 ? launch_product<InFloat<V, 1>>(p, launch)
                          : launch_product<InFloat<V, 4>>(p, launch);
  } else {
    return p.vectors <= 8 ? launch_product<OnTensorCores<T, V, 8>>(p, launch)
                          : launch_product<OnTensorCores<T, V, 16>>(p, launch);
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
