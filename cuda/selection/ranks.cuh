// Scores keys for select_keys. Keys are a fragment's rows and queries its columns, so the sum over
// a group's heads stays in the accumulators' own registers.
#pragma once

#include "cuda/device/softmax.cuh"
#include "cuda/mma/tile.cuh"
#include "cuda/selection/chunk.cuh"

namespace jsa::cuda::selection {

constexpr int kWarps = mma::kWarps, kThreads = mma::kThreads;

// An Engine multiplies keys by queries, and lives in shared memory. For each head, its `run` calls
// `load(head)`, waits for the copies which that starts, and calls `visit(head, products)`. It
// aims for kBlocks thread blocks on a multiprocessor.

// The Engine for 16-bit inputs. `Keys` multiplies by mma.sync (ranks.cu) or by wgmma
// (hopper/ranks.cu). Fragment f of a warp has the keys from 64 f + 16 warp on.
template <typename Keys>
struct OnTensorCores {
  using T = typename Keys::T;
  static constexpr int kFragments = 2, kQueries = 64, kBlocks = Keys::kBlocks;

  template <typename Load, typename Visit>
  JSA_DEVICE void run(const SelectionParams& p, QueryTile tile, int first_key, int head, int heads,
                      Load load, Visit visit) {
    const auto start = [&](int next) {
      mma::start_load(query[next % 2], p.query, tile.batch, tile.first_query, next);
      load(next);
    };
    __syncthreads();
    mma::start_load(key, p.key, tile.batch, first_key, tile.key_head);
    start(head);
    Keys::wait_for_loads();
    const Keys keys(key);
    JSA_LOOP
    for (const int last = head + heads - 1; head <= last; ++head) {
      float products[kFragments][kQueries / 2];
      keys.multiply(products, query[head % 2], [&] {
        if (head < last) start(head + 1);
      });
      visit(head, products);
      Keys::wait_for_loads();
    }
  }

  typename Keys::template Tile<16 * kFragments * kWarps> key;
  typename Keys::template Tile<kQueries> query[2];
};

template <typename Engine>
constexpr int kKeysAtOnce = 16 * Engine::kFragments * kWarps;

template <typename Engine>
struct Storage {
  using Real = RealOf<typename Engine::T>;

  Engine engine;
  QueryMasking masking[Engine::kQueries];
  // A number for each query. The first axis is the head's parity in ranks_kernel (double
  // buffering), and the warp in statistics_kernel.
  alignas(16) Real weights[kWarps][Engine::kQueries], tops[kWarps][Engine::kQueries];

  JSA_DEVICE static Storage& of(const SelectionParams& p, const QueryTile& tile) {
    Storage& shared = mma::shared_storage<Storage>();
    if (threadIdx.x < Engine::kQueries)
      shared.masking[threadIdx.x] = QueryMasking::of(p, tile, threadIdx.x);
    __syncthreads();
    return shared;
  }
};

// The masking of a thread's entries.
template <typename Engine>
class KeptKeys {
 public:
  JSA_DEVICE KeptKeys(const SelectionParams& p, const QueryTile& tile, const QueryMasking* queries,
                      int first_key)
      : first_key_(first_key + 16 * warp()) {
    const int32_t* const ids = p.key_ids.of<int32_t>(tile.batch, tile.key_head);
    const uint8_t* const mask = p.key_mask.of<uint8_t>(tile.batch, tile.key_head);
    JSA_UNROLL
    for (int row = 0; row < 2 * Engine::kFragments; ++row) {
      const int own = key(row / 2, 2 * row), id = ids[p.key_ids.column(own)];
      if (!mask[p.key_mask.column(own)]) continue;
      JSA_UNROLL
      for (int n = 0; n < Engine::kQueries / 4; ++n) {
        const int entry = n / 2 * 4 + row % 2 * 2 + n % 2;
        const QueryMasking query = queries[fragment_column(entry)];
        bits_[row / 2] |= uint32_t(query.begin <= own && own < query.end && query.id == id)
                          << entry;
      }
    }
  }

  JSA_DEVICE int key(int fragment, int entry) const {
    return first_key_ + 16 * kWarps * fragment + fragment_row(half_of(entry));
  }

  JSA_DEVICE bool has(int fragment, int entry) const { return bits_[fragment] >> entry & 1; }

  JSA_DEVICE bool any_in_block() const {
    return __syncthreads_or(bits_[0] || bits_[Engine::kFragments - 1]);
  }

 private:
  int first_key_;
  uint32_t bits_[Engine::kFragments] = {};
};

template <typename Real>
JSA_DEVICE Real exponential(Real x) {
  return power_of_two(x * Real(kLog2E));
}

// Unlike fmax, these propagate NaN.
JSA_DEVICE double at_least(double x, double floor) { return x < floor ? floor : x; }

JSA_DEVICE float at_least(float x, float floor) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
  return x;
}

template <typename Real>
JSA_DEVICE Real* softmax_of(const Chunk& chunk, int tile, int group, int member) {
  return static_cast<Real*>(chunk.softmax) + (int64_t{tile} * group + member) * 2 * chunk.height;
}

// For one head of a query tile, saves two numbers a query: its weight divided by its softmax's
// denominator, and its largest logit.
template <typename Engine>
__global__ void __launch_bounds__(kThreads)
    statistics_kernel(const __grid_constant__ SelectionParams p, const Chunk chunk) {
  using Real = RealOf<typename Engine::T>;
  constexpr int kColumns = Engine::kQueries / 4;
  const QueryTile tile = chunk.tile(blockIdx.y);
  auto& shared = Storage<Engine>::of(p, tile);
  const int head = tile.key_head * gridDim.x + blockIdx.x;
  const Real scale = *p.scale.of<Real>(tile.batch);
  const auto join = [](Real& top, Real& sum, Real other_top, Real other_sum) {
    const Real highest = fmax(top, other_top);
    sum = sum * exponential(top - highest) + other_sum * exponential(other_top - highest);
    top = highest;
  };

  Real top[kColumns], sum[kColumns] = {};
  JSA_UNROLL
  for (Real& x : top) x = kLowest<Real>;
  for (int first_key = 0; first_key < p.key.tokens; first_key += kKeysAtOnce<Engine>) {
    const KeptKeys<Engine> kept(p, tile, shared.masking, first_key);
    if (!kept.any_in_block()) continue;
    const auto absorb = [&](int, auto& products) {
      JSA_UNROLL
      for (int n = 0; n < kColumns; ++n) {
        Real logits[2 * Engine::kFragments], highest = kLowest<Real>, total = 0;
        JSA_UNROLL
        for (int row = 0; row < 2 * Engine::kFragments; ++row) {
          const int entry = n / 2 * 4 + row % 2 * 2 + n % 2;
          const Real logit = rounded_product(products[row / 2][entry], scale);
          highest = fmax(highest, logits[row] = kept.has(row / 2, entry) ? logit : -INFINITY);
        }
        JSA_UNROLL
        for (const Real logit : logits) total += exponential(logit - highest);
        join(top[n], sum[n], highest, total);
      }
    };
    shared.engine.run(p, tile, first_key, head, 1, [](int) {}, absorb);
  }

  const int own = warp();
  JSA_UNROLL
  for (int n = 0; n < kColumns; ++n) {
    JSA_UNROLL
    for (int apart = 4; apart < 32; apart *= 2) {
      join(top[n], sum[n], __shfl_xor_sync(kAllLanes, top[n], apart),
           __shfl_xor_sync(kAllLanes, sum[n], apart));
    }
    const int column = fragment_column(n / 2 * 4 + n % 2);
    if (lane() < 4) shared.tops[own][column] = top[n], shared.weights[own][column] = sum[n];
  }
  __syncthreads();
  if (const int row = threadIdx.x; row < chunk.height) {
    Real highest = kLowest<Real>, total = 0;
    for (int w = 0; w < kWarps; ++w)
      join(highest, total, shared.tops[w][row], shared.weights[w][row]);
    Real* const results = softmax_of<Real>(chunk, blockIdx.y, gridDim.x, blockIdx.x);
    results[row] =
        p.weights.of<Real>(tile.batch, head)[p.weights.row(tile.first_query + row)] / total;
    results[chunk.height + row] = highest;
  }
}

// NaN ranks with infinity, -infinity with the lowest number, and -0 with 0.
template <typename Real>
JSA_DEVICE RankOf<Real> rank_of(Real score) {
  constexpr RankOf<Real> kSign = RankOf<Real>{1} << (8 * sizeof(Real) - 1);
  const Real bounded = isnan(score) ? Real(INFINITY) : fmax(score, kLowest<Real>);
  const RankOf<Real> size = bit_cast<RankOf<Real>>(bounded) & ~kSign;
  return bounded < 0 ? kSign - size : kSign + size;
}

template <typename Engine>
__global__ void __launch_bounds__(kThreads, Engine::kBlocks)
    ranks_kernel(const __grid_constant__ SelectionParams p, const Chunk chunk) {
  using Real = RealOf<typename Engine::T>;
  constexpr int kFragments = Engine::kFragments, kSize = Engine::kQueries / 2;
  const QueryTile tile = chunk.tile(blockIdx.y);
  auto& shared = Storage<Engine>::of(p, tile);
  const int group = p.query.heads / p.key.heads, first_head = tile.key_head * group;
  const int first_key = blockIdx.x * kKeysAtOnce<Engine>;
  const Real scale = *p.scale.of<Real>(tile.batch);
  const KeptKeys<Engine> kept(p, tile, shared.masking, first_key);

  const auto load = [&](int head) {
    if (threadIdx.x >= Engine::kQueries) return;
    const int row = lesser<int>(threadIdx.x, chunk.height - 1);
    const Real* weight =
        p.weights.of<Real>(tile.batch, head) + p.weights.row(tile.first_query + row);
    if (p.activation == Activation::kSoftmax) {
      weight = softmax_of<Real>(chunk, blockIdx.y, group, head - first_head) + row;
      start_copy_of_one(shared.tops[head % 2][threadIdx.x], weight + chunk.height);
    }
    start_copy_of_one(shared.weights[head % 2][threadIdx.x], weight);
  };
  Real totals[kFragments][kSize] = {};
  const auto add = [&](int head, auto& products) {
    const auto add_as = [&](auto activate) {
      const Real *const weights = shared.weights[head % 2] + fragment_column(0),
                        *const tops = shared.tops[head % 2] + fragment_column(0);
      JSA_UNROLL
      for (int i = 0; i < kFragments * kSize; ++i) {
        const int f = i % kFragments, entry = i / kFragments, step = entry / 4 * 8 + entry % 2;
        totals[f][entry] += weights[step] * activate(products[f][entry], tops[step]);
      }
    };
    if (p.activation == Activation::kSoftmax) {
      add_as([scale](Real product, Real top) {
        return exponential(rounded_product(product, scale) - top);
      });
    } else {
      // The scale is positive, so here it changes no order.
      const Real floor = p.activation == Activation::kRelu ? 0 : -INFINITY;
      add_as([floor](Real product, Real) { return at_least(product, floor); });
    }
  };
  if (kept.any_in_block()) shared.engine.run(p, tile, first_key, first_head, group, load, add);

  auto* const ranks = static_cast<RankOf<Real>*>(chunk.ranks);
  JSA_UNROLL
  for (int i = 0; i < kFragments * kSize; ++i) {
    const int f = i / kSize, entry = i % kSize, row = fragment_column(entry);
    if (row >= chunk.height || kept.key(f, entry) >= p.key.tokens) continue;
    ranks[(int64_t{blockIdx.y} * chunk.height + row) * p.key.tokens + kept.key(f, entry)] =
        kept.has(f, entry) ? rank_of(totals[f][entry]) : 0;
  }
}

template <typename Engine>
cudaError_t rank_with(const SelectionParams& p, const Chunk& chunk, const Launch& launch) {
  const auto start = [&](auto kernel, int blocks) {
    return start_kernel(kernel, dim3(blocks, chunk.tiles), kThreads, sizeof(Storage<Engine>),
                        launch, p, chunk);
  };
  if (p.activation == Activation::kSoftmax)
    JSA_RETURN_IF_ERROR(start(kListed<statistics_kernel<Engine>>, p.query.heads / p.key.heads));
  return start(kListed<ranks_kernel<Engine>>, ceil_div(p.key.tokens, kKeysAtOnce<Engine>));
}

}  // namespace jsa::cuda::selection
