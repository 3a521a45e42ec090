// Gets a score program's tables to the consumers in time. A warp scheduler has only two consumer
// warps, too few to hide a load that misses the cache.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace jsa::cuda::hopper {

// Called by a producer warp, which runs some steps ahead of the consumers.
template <Axis kOwn, int kOwnRows, int kStepRows>
JSA_DEVICE void prefetch_tables(const Problem& p, const Tables& tables, const PostedStep& step) {
  if (Program::kTables == 0 || (step.flags & kNoTiles)) return;
  constexpr bool kByQuery = kOwn == Axis::kQuery;
  constexpr int kQueries = kByQuery ? kOwnRows : kStepRows, kKeys = kByQuery ? kStepRows : kOwnRows;
  const int query = kByQuery ? step.own_start : step.start;
  const int key = kByQuery ? step.start : step.own_start;
  const HeadScores<float> head = step.scores(p, tables);
  const auto pair = [&](int down, int across) {
    return Pair{tables, head.matrices, query + down, key + across};
  };
  if constexpr (Program::kPairTable >= 0) {
    using Stored = typename Program::PairType;
    constexpr int kPerCacheLine = 128 / sizeof(Stored),
                  kCacheLines = ceil_div(kKeys, kPerCacheLine);
    JSA_LOOP
    for (int n = lane(); n < kQueries * kCacheLines; n += 32) {
      const Pair at = pair(n / kCacheLines, n % kCacheLines * kPerCacheLine);
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(at.find<Stored>(Program::kPairTable, at.query, at.key)));
    }
  }
  // The step's antidiagonal touches every sector that it needs of the tables by query, by key and
  // by distance. Running the program on those pairs leaves the sectors in L1.
  Pair at = pair(lane() * kQueries / 32, (31 - lane()) * kKeys / 32);
  at.is_staged = true;
  const float result = Program::in_units(at, head.scale, head.scale) + Program::survives(at) +
                       ((step.flags & kMasked) && Program::keeps(at));
  // A harmless use of the result, so that ptxas cannot remove the loads.
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.f32 p, %0, 0f7F7FFFFE;\n@p nanosleep.u32 0;\n}" ::"f"(result));
}

// A fragment of the program's 16-bit table by pair, such as a dense bias. In the accumulators'
// layout every load would touch eight cache lines, so it is loaded along its rows, and rearranged
// in the warp's staging memory.
template <Axis kOwn, int kColumns>
class StagedTable {
  static constexpr bool kByQuery = kOwn == Axis::kQuery;
  // 16-byte vectors in a staged row of the table. The staging memory holds 64 fragment columns.
  static constexpr int kVectors = kByQuery ? 8 : 2;

 public:
  static constexpr bool kIsUsed =
      Program::kPairTable >= 0 && sizeof(typename Program::PairType) == 2 && kColumns % 64 == 0;

  // For the fragment from `own_row` of the step's owned tokens on. Call it during the step before.
  JSA_DEVICE void start_loads(const Problem& p, const Tables& tables, const PostedStep& step,
                              int own_row) {
    if constexpr (kIsUsed) {
      memset(words_, 0, sizeof(words_));  // or the old words would hold registers until here
      if (step.flags & kEnd) return;
      const HeadScores<float> head = step.scores(p, tables);
      const Origin at{step.batch, step.head, step.own_start + own_row, step.start};
      const Table& table = tables.table[Program::kPairTable];
      const uint16_t* const start =
          Pair{tables, head.matrices}.start<uint16_t>(Program::kPairTable);
      const int row = (kByQuery ? at.own : at.streamed) + lane() / kVectors;
      const int column = (kByQuery ? at.streamed : at.own) + lane() % kVectors * 8;
      JSA_UNROLL
      for (int n = 0; n < kColumns / 16; ++n) {
        const int down = kByQuery ? n % 4 * 4 : 16 * n, across = kByQuery ? n / 4 * 64 : 0;
        const uint16_t* const source = start + lesser(column + across, table.columns - 8) +
                                       uint64_t{table.row(row + down)} * unsigned(table.columns);
        uint32_t (&w)[4] = words_[n];
        asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "l"(source));
      }
    }
  }

  JSA_DEVICE void rearrange(char* staging) {
    const auto offset = [](int row, int vector) {
      return 16 * (row * kVectors + (vector ^ row * kVectors / 8 % kVectors));
    };
    JSA_UNROLL
    for (int first = 0; kIsUsed && first < kColumns / 16; first += 4) {
      JSA_UNROLL
      for (int n = 0; n < 4; ++n) {
        const uint32_t (&w)[4] = words_[first + n];
        const int row = (32 * n + lane()) / kVectors;
        *reinterpret_cast<uint4*>(staging + offset(row, lane() % kVectors)) = {w[0], w[1], w[2],
                                                                               w[3]};
      }
      __syncwarp();
      JSA_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int own = kByQuery ? offset(lane() % 16, 2 * n + lane() / 16)
                                 : offset(16 * n + lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
        load_matrices</*kTransposed=*/!kByQuery>(words_[first + n], shared_address(staging) + own);
      }
      __syncwarp();
    }
  }

  // Attaches the staged entry to its Pair: this is the `amend` of StepScores::to_logits.
  JSA_DEVICE Pair operator()(Pair pair, int entry) const {
    if (!kIsUsed) return pair;
    const uint32_t two = words_[entry / 8][entry / 2 % 4];
    pair.is_staged = true, pair.staged = entry % 2 ? two & 0xFFFF0000 : two << 16;
    return pair;
  }

 private:
  uint32_t words_[kColumns / 16][4];
};

}  // namespace jsa::cuda::hopper
