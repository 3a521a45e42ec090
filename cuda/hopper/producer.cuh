// How a producer warp fills a stage. Tokens come by TMA where they lie in order or in evenly spaced
// runs, and otherwise row by row, by cp.async, into the same layout.
#pragma once

#include "cuda/hopper/tables.cuh"

namespace jsa::cuda::hopper {

// A tensor and its TMA descriptor. Without kMayReorder, its tokens must be in their own order.
template <bool kMayReorder = true>
struct Operand {
  const Tensor& tensor;
  const CUtensorMap& map;

  // Fills kRows rows of the tile, from `first_row` on.
  template <typename Tile, int kRows = Tile::kRows>
  JSA_DEVICE void load(Tile& tile, TileOrigin origin, Barrier& loaded, int first_row = 0) const {
    if (!kMayReorder || !tensor.addresses) {
      if (elect_one()) load_box<kRows>(tile, map, in_tensor(origin), loaded, first_row);
    } else if (tensor.run) {
      load_runs<kRows>(tile, origin, loaded, first_row);
    } else {
      gather<kRows>(tile, origin, first_row);
      loaded.expect_copies();
    }
  }

  // Starts to bring a tile into L2, for a load that cannot start yet.
  template <typename Tile>
  JSA_DEVICE void prefetch(TileOrigin origin) const {
    if (!kMayReorder || !tensor.addresses) {
      if (elect_one()) prefetch_box_to_l2<Tile>(map, in_tensor(origin));
      return;
    }
    const uint16_t* const start = tensor.row<uint16_t>(origin.batch, 0, origin.head);
    JSA_LOOP
    for (int row = lane(); row < Tile::kRows; row += 32) {
      const int token = tensor.address(origin.batch, origin.place + row);
      JSA_LOOP
      for (int column = 0; token >= 0 && column < tensor.width; column += 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(at_token(start, tensor, token) + column));
    }
  }

 private:
  JSA_DEVICE TileOrigin in_tensor(TileOrigin origin) const {
    return {tensor.batch(origin.batch), origin.place, origin.head};
  }

  // Each lane loads one run by TMA. Its first and last addresses say which places have tokens.
  template <int kRows, typename Tile>
  JSA_DEVICE void load_runs(Tile& tile, TileOrigin origin, Barrier& loaded, int first_row) const {
    const int run = tensor.run, row = lane() * run, stride = tensor.run_stride.value();
    if (elect_one()) loaded.expect_bytes(kRows * Tile::kRowBytes * Tile::kSlabs);
    __syncwarp();
    if (row >= kRows) return;
    int first = -1, last = -1;
    if (origin.place + row < tensor.num_addresses) {
      const int32_t* const table = tensor.addresses + origin.batch * tensor.address_stride;
      first = __ldg(table + origin.place + row);
      last = __ldg(table + lesser(origin.place + row + run, tensor.num_addresses) - 1);
    }
    // For a place with no token, the table holds ~t, where t is the nearest token in its run.
    const int low = greater(first, ~first), high = greater(last, ~last);
    const bool is_empty = (first & last) < 0 || low > high || high >= tensor.tokens;
    const int missing = is_empty ? run : greater(run - 1 - (high - low) / tensor.run_stride, 0);
    const int shift = first < 0 ? -missing : missing;
    const int start = is_empty ? 0 : low - greater(shift, 0) * stride;
    load_run(tile, map, {tensor.batch(origin.batch), start, origin.head}, shift, loaded,
             first_row + row);
  }

  template <int kRows, typename Tile>
  JSA_DEVICE void gather(Tile& tile, TileOrigin origin, int first_row) const {
    constexpr int kLanesPerRow = Tile::kRowBytes / 16, kRowsAtOnce = 32 / kLanesPerRow;
    const int vector = lane() % kLanesPerRow, own_row = lane() / kLanesPerRow;
    const uint16_t* const start = tensor.row<uint16_t>(origin.batch, 0, origin.head) + 8 * vector;
    // Lane l knows the tokens of rows l, l + 32 and so on.
    int tokens[kRows / 32];
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i)
      tokens[i] = tensor.address(origin.batch, origin.place + 32 * i + lane());
    JSA_LOOP
    for (int row = own_row; row < 32; row += kRowsAtOnce) {
      const uint32_t target = tile.address(first_row + row, vector);
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const int token = __shfl_sync(kAllLanes, tokens[i], row);
        JSA_UNROLL
        for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
          start_copy_or_clear(target + Tile::offset(32 * i, column),
                              at_token(start, tensor, token) + column, token,
                              column + 8 * vector < tensor.width);
        }
      }
    }
  }
};

// The producer loop for keys or values. Given `tables`, it also prefetches the score program's.
template <bool kMayReorder = true, typename Tile, int kStages>
JSA_DEVICE void produce_by_key(const AttentionParams& p, Operand<kMayReorder> operand,
                               StepQueue& steps, Tile (&tiles)[kStages], Ring<kStages>& ring,
                               const Tables* tables = nullptr) {
  Cursor<kStages> cursor;
  steps.for_each([&](const PostedStep& step) {
    const TileOrigin origin{step.batch, step.start, p.key_head(step.head)};
    operand.load(tiles[cursor.stage()], origin, ring.acquire(cursor));
    ring.commit(cursor);
    if (tables) prefetch_tables<Axis::kQuery, kTile, Tile::kRows>(p, *tables, step);
  });
}

}  // namespace jsa::cuda::hopper
