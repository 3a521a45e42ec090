// The gradients of keys and values from the pass by query, added to float32 sums by atomics. A pass
// by key would load every head's query for each entry of a list, which for narrow blocks is far
// more traffic than the atomics.
#pragma once

#include "cuda/gathered/walk.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::gathered {

// A step's weights and the gradient of its scores (P and dS), in shared memory.
template <int kRows, int kStep>
struct ScoreTiles {
  mma::SharedTile<kRows, kStep> weights, d_scores;

  // Stores one warp's fragment of each.
  template <int kSize>
  JSA_DEVICE void write(const uint32_t (&own_weights)[kSize], const uint32_t (&own_d_scores)[kSize],
                        int first_row, int first_column = 0) {
    JSA_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      const auto in = [&](const auto& tile) {
        return [&](int row, int vector) {
          return tile.address(first_row + row, first_column / 8 + i / 2 + vector);
        };
      };
      store_matrices(own_weights + i, in(weights));
      store_matrices(own_d_scores + i, in(d_scores));
    }
  }
};

// Adds a fragment's row of KeySums::kGroup columns. L2 adds a whole line faster than two halves, so
// the lanes of an even and an odd row trade halves, and all eight add to one row and then the
// other.
JSA_DEVICE void add_lines(float* const (&rows)[2], int column, const float* sums) {
  const bool is_odd = lane() & 4;
  float lines[2][4];
  JSA_UNROLL
  for (int e = 0; e < 4; ++e) {
    const float low = sums[e / 2 * 4 + e % 2], high = sums[8 + e / 2 * 4 + e % 2];
    const float traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
    lines[0][e] = is_odd ? traded : low, lines[1][e] = is_odd ? high : traded;
  }
  JSA_UNROLL
  for (int n = 0; n < 2; ++n) {
    if (rows[n]) add_four(rows[n] + column, lines[n][0], lines[n][1], lines[n][2], lines[n][3]);
  }
}

// 16 columns of P or dS, transposed: the left operand of a product that sums over the owned rows.
template <typename T, int kRows>
class Transposed {
 public:
  template <typename ScoreTile>
  JSA_DEVICE Transposed(const ScoreTile& score_tile, int first_column) {
    JSA_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      const int own = row + lane() / 16 * 8 + lane() % 8;
      load_matrices<true>(left_[row / 16],
                          score_tile.address(own, first_column / 8 + lane() / 8 % 2));
    }
  }

  template <typename Tile>
  JSA_DEVICE void add_product(float (&sums)[KeySums::kGroup / 2], const Tile& tile,
                              int column) const {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t top = tile.address(lane() % 16, column / 8 + 2 * half + lane() / 16);
      JSA_UNROLL
      for (int row = 0; row < kRows; row += 16) {
        uint32_t right[4];
        load_matrices<true>(right, top + Tile::offset(row, 0));
        mma::multiply_add_wide<T>(sums + 8 * half, left_[row / 16], right);
      }
    }
  }

 private:
  uint32_t left_[kRows / 16][4];
};

// All kWarps warps must call this. They divide the keys, then the columns. `tokens` is as in Step.
template <typename T, int kWarps, int kRows, int kStep, typename QueryTile, typename OutTile>
JSA_DEVICE void scatter(const RowBackwardParams& p, const Owned& owned, float scale,
                        const ScoreTiles<kRows, kStep>& score_tiles, const QueryTile& query,
                        const OutTile& d_out, const int (&tokens)[kStep / 32]) {
  constexpr int kFragments = kStep / 16, kWarpsPerFragment = greater(kWarps / kFragments, 1);
  const KeySums layout(p);
  const float boost = boost_of<float>(p);
  const int key_head = p.key_head(owned.first_head), own_warp = warp();
  JSA_LOOP
  for (int fragment = own_warp % kFragments; fragment < kFragments; fragment += kWarps) {
    const int held = fragment < 2 ? +tokens[0] : +tokens[kStep / 32 - 1];
    float* rows[2][2];
    JSA_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int row = 16 * fragment + fragment_row(n / 2) / 2 * 2 + n % 2;
      const int token = __shfl_sync(kAllLanes, held, row);
      rows[n / 2][n % 2] =
          token < 0 ? nullptr : layout.row(owned.batch, token, key_head) + lane() % 8 * 4;
    }
    const Transposed<T, kRows> weights(score_tiles.weights, 16 * fragment);
    const Transposed<T, kRows> d_scores(score_tiles.d_scores, 16 * fragment);
    JSA_LOOP
    for (int column = own_warp / kFragments * layout.kGroup; column < layout.width();
         column += kWarpsPerFragment * layout.kGroup) {
      float sums[layout.kGroup / 2] = {};
      if (column < p.key.width) d_scores.add_product(sums, query, column);
      scale_rows(sums, {scale / boost, scale / boost});
      if (unsigned(column - layout.value_start()) < unsigned(p.value.width))
        weights.add_product(sums, d_out, column - layout.value_start());
      scale_rows(sums, {boost, boost});
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) add_lines(rows[half], column, sums + 2 * half);
    }
  }
}

}  // namespace jsa::cuda::gathered
