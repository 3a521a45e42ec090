// sddmm and spmm of 16-bit blocks on tensor cores. A warp owns up to 16 tokens of one block row,
// and takes their pairs 32 at a time.
//
// Moving the stored values is the bottleneck, so operands come straight from L1, 16 bytes to a
// lane. That is not mma's operand layout, but any order of the summed axis gives the same sum, and
// the order of the other axes is chosen so that results leave 16 bytes at a time too.
#include "common/masking.h"
#include "common/row_walk.h"
#include "cuda/device/mma.cuh"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::blocks {
namespace {

constexpr int kWarps = 4;
constexpr int kStepPairs = 32;
constexpr int kSlabColumns = 64;

using Octet = Words<4>;  // eight elements
using Pair = RowWalk<>::Pair;

struct Grid {
  Divisor bands, slabs;  // a band is the tokens that one warp owns
  int band_tokens;
  unsigned num_warps;
};

struct Band {
  int batch, first_token, tokens, first_column;
  RowWalk<> walk;
  PairRange pairs;

  JSA_DEVICE static unsigned index() { return blockIdx.x * kWarps + warp(); }

  JSA_DEVICE Band(const StepParams& p, const Grid& grid, int index)
      : batch(index / grid.bands / grid.slabs),
        first_token(index % grid.bands * grid.band_tokens),
        tokens(grid.band_tokens),
        first_column(index / grid.bands % grid.slabs * kSlabColumns),
        walk(p.lists, p.lists.batch(batch)),
        pairs(walk.pairs(first_token)) {}

  // A pair of the band's token `row`; its place is -1 if there is none.
  JSA_DEVICE Pair pair(int row, int number) const {
    return row < tokens && number < pairs.end ? walk.in_block(first_token + row, number)
                                              : Pair{-1, -1};
  }
};

// Zero for a negative token, and past the tensor's ends.
JSA_DEVICE Octet load(const Tensor& t, const uint16_t* start, int token, int column) {
  if (token < 0 || token >= t.tokens || column >= t.width) return {};
  return *reinterpret_cast<const Octet*>(start + int64_t{token} * t.width + column);
}

// Clears the halves of `word` whose bits, the lowest two of `kept`, are not set.
JSA_DEVICE uint32_t keep_halves(uint32_t word, uint32_t kept) {
  return word & ((kept & 1 ? 0xFFFF : 0) | (kept & 2 ? 0xFFFF0000 : 0));
}

// Packs the low halves of two words into one, or with `half` their high halves.
JSA_DEVICE uint32_t join_halves(uint32_t low, uint32_t high, int half) {
  return __byte_perm(low, high, half ? 0x7632 : 0x5410);
}

template <typename T>
__global__ void __launch_bounds__(32 * kWarps)
    sddmm_kernel(const __grid_constant__ StepParams p, const Grid grid) {
  if (Band::index() >= grid.num_warps) return;
  const Band band(p, grid, Band::index());
  const int quad = lane() / 4, member = lane() % 4;
  const uint16_t* const a = p.first.row<uint16_t>(band.batch, 0, 0);
  const uint16_t* const b = p.second.row<uint16_t>(band.batch, 0, 0);
  uint16_t* const values = p.result.result_row<uint16_t>(band.batch, 0, 0);

  for (int first = band.pairs.begin; first < band.pairs.end; first += kStepPairs) {
    // Column c of product j is pair c / 2 * 8 + 2 * j + c % 2, so a lane gets eight adjacent pairs.
    const int run_start = band.pair(0, first + quad / 2 * 8).token;
    float sums[4][4] = {};
    for (int column = 0; column < p.first.width; column += 32) {
      const int own_column = column + 8 * member;
      const Octet upper = load(p.first, a, band.first_token + quad, own_column);
      const Octet lower = load(p.first, a, band.first_token + quad + 8, own_column);
      JSA_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int key = run_start < 0 ? -1 : run_start + 2 * j + quad % 2;
        const Octet row = load(p.second, b, key, own_column);
        JSA_UNROLL
        for (int w = 0; w < 4; w += 2) {
          multiply_add<T>(sums[j],
                          {upper.word[w], lower.word[w], upper.word[w + 1], lower.word[w + 1]},
                          row.word[w], row.word[w + 1]);
        }
      }
    }
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Pair pair = band.pair(quad + 8 * half, first + 8 * member);
      if (pair.place < 0) continue;
      const uint32_t kept = band.walk.kept_run(band.first_token + quad + 8 * half, pair);
      Octet run;
      JSA_UNROLL
      for (int j = 0; j < 4; ++j) {
        run.word[j] =
            keep_halves(pack_pair<T>(sums[j][2 * half], sums[j][2 * half + 1]), kept >> 2 * j);
      }
      *reinterpret_cast<Octet*>(values + pair.place) = run;
    }
  }
  band.walk.for_each_uncovered(int64_t{band.first_token / band.tokens} * 32 + lane(),
                               int64_t{grid.bands.value()} * 32,
                               [&](int64_t place) { values[place] = 0; });
}

// A lane's operands for one step: its eight pairs' tokens, and their values for two owned tokens.
struct Factors {
  int tokens[8];
  Octet values[2];
};

// By query, a lane's two owned tokens are eight apart, and each one's values are contiguous.
JSA_DEVICE Factors factors_by_query(const Band& band, const uint16_t* values, int first) {
  Factors f{};
  const int number = first + lane() % 4 * 8, run_start = band.pair(0, number).token;
  JSA_UNROLL
  for (int i = 0; i < 8; ++i) f.tokens[i] = run_start < 0 ? -1 : run_start + i;
  JSA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Pair pair = band.pair(fragment_row(half), number);
    if (pair.token < 0) continue;
    const uint32_t kept = band.walk.kept_run(band.first_token + fragment_row(half), pair);
    const Octet run = *reinterpret_cast<const Octet*>(values + pair.place);
    JSA_UNROLL
    for (int w = 0; w < 4; ++w) f.values[half].word[w] = keep_halves(run.word[w], kept >> 2 * w);
  }
  return f;
}

// By key, a lane's two owned tokens are adjacent, so one word holds both values for a query.
JSA_DEVICE Factors factors_by_key(const Band& band, const uint16_t* values, int first) {
  Factors f;
  const Pair own = band.pair(0, first + lane());
  const int row = lane() / 4 * 2;
  uint32_t words[8] = {};
  JSA_UNROLL
  for (int i = 0; i < 8; ++i) {
    f.tokens[i] = __shfl_sync(kAllLanes, own.token, lane() % 4 * 8 + i);
    const int64_t place = __shfl_sync(kAllLanes, own.place, lane() % 4 * 8 + i) + row;
    if (f.tokens[i] < 0 || row >= band.tokens) continue;
    words[i] =
        keep_halves(*reinterpret_cast<const uint32_t*>(values + place), band.walk.kept_bits(place));
  }
  JSA_UNROLL
  for (int i = 0; i < 8; ++i) {
    f.values[i % 2].word[i / 2] = join_halves(words[i / 2 * 2], words[i / 2 * 2 + 1], i % 2);
  }
  return f;
}

template <typename T, Axis kOwn>
__global__ void __launch_bounds__(32 * kWarps)
    spmm_kernel(const __grid_constant__ StepParams p, const Grid grid) {
  if (Band::index() >= grid.num_warps) return;
  const Band band(p, grid, Band::index());
  const int quad = lane() / 4;
  const uint16_t* const values = p.first.row<uint16_t>(band.batch, 0, 0);
  const uint16_t* const b = p.second.row<uint16_t>(band.batch, 0, 0);

  // Column c of product j is the slab's column 8 * c + j.
  float sums[8][4] = {};
  for (int first = band.pairs.begin; first < band.pairs.end; first += kStepPairs) {
    const Factors f = kOwn == Axis::kQuery ? factors_by_query(band, values, first)
                                           : factors_by_key(band, values, first);
    Octet rows[8];
    JSA_UNROLL
    for (int i = 0; i < 8; ++i)
      rows[i] = load(p.second, b, f.tokens[i], band.first_column + 8 * quad);
    const auto& [upper, lower] = f.values;
    JSA_UNROLL
    for (int w = 0; w < 4; w += 2) {
      JSA_UNROLL
      for (int j = 0; j < 8; ++j) {
        const auto two_rows = [&](int i) {
          return join_halves(rows[i].word[j / 2], rows[i + 1].word[j / 2], j % 2);
        };
        multiply_add<T>(sums[j],
                        {upper.word[w], lower.word[w], upper.word[w + 1], lower.word[w + 1]},
                        two_rows(2 * w), two_rows(2 * w + 2));
      }
    }
  }

  JSA_UNROLL
  for (int entry = 0; entry < 4; ++entry) {
    const int row = kOwn == Axis::kQuery ? fragment_row(half_of(entry)) : 2 * quad + half_of(entry);
    const int token = band.first_token + row,
              column = band.first_column + 8 * fragment_column(entry);
    if (row >= band.tokens || token >= p.result.tokens || column >= p.result.width) continue;
    Octet run;
    JSA_UNROLL
    for (int w = 0; w < 4; ++w)
      run.word[w] = pack_pair<T>(sums[2 * w][entry], sums[2 * w + 1][entry]);
    *reinterpret_cast<Octet*>(p.result.result_row<T>(band.batch, token, 0) + column) = run;
  }
}

cudaError_t launch_bands(Kernel<StepParams, Grid> kernel, const StepParams& p, const Launch& launch,
                         int slabs) {
  const int band_tokens = lesser(1 << p.lists.own_shift, 16);
  const int bands = p.lists.padded_tokens() / band_tokens;
  const int64_t warps = int64_t{p.batch} * slabs * bands;
  if (warps > INT32_MAX) return cudaErrorInvalidConfiguration;
  const Grid grid{Divisor(bands), Divisor(slabs), band_tokens, static_cast<unsigned>(warps)};
  return start_kernel(kernel, ceil_div<int64_t>(warps, kWarps), 32 * kWarps, 0, launch, p, grid);
}

}  // namespace

cudaError_t sddmm(const StepParams& p, const Launch& launch) {
  const bool is_half = p.dtype == DType::kFloat16;
  return launch_bands(
      is_half ? kListed<sddmm_kernel<__half>> : kListed<sddmm_kernel<__nv_bfloat16>>, p, launch, 1);
}

cudaError_t spmm(const StepParams& p, const Launch& launch) {
  const auto of_type = [&](auto element) {
    using T = decltype(element);
    return p.lists.own == Axis::kQuery ? kListed<spmm_kernel<T, Axis::kQuery>>
                                       : kListed<spmm_kernel<T, Axis::kKey>>;
  };
  return launch_bands(p.dtype == DType::kFloat16 ? of_type(__half{}) : of_type(__nv_bfloat16{}), p,
                      launch, ceil_div(p.result.width, kSlabColumns));
}

}  // namespace jsa::cuda::blocks
