// How a producer warp fills a stage. Tokens come by TMA where they lie in order or in boxes, and
// otherwise row by row, by cp.async, into the same layout.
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
    } else if (tensor.box.rows) {
      load_boxes<kRows>(tile, origin, loaded, first_row);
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

  // Each lane loads one box.
  template <int kRows, typename Tile>
  JSA_DEVICE void load_boxes(Tile& tile, TileOrigin origin, Barrier& loaded, int first_row) const {
    const int places = tensor.box.places(), row = lane() * places;
    int tokens[kRows / 32];
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i)
      tokens[i] = tensor.address(origin.batch, origin.place + 32 * i + lane());
    uint32_t filled = 0;  // a bit for each of the box's places that has a token
    int first_token = -1;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const uint32_t bits =
          __ballot_sync(kAllLanes, tokens[i] >= 0) >> row % 32 & ~0u >> (32 - places);
      const int token = __shfl_sync(kAllLanes, tokens[i], row + __ffs(bits) - 1);
      if (row / 32 == i) filled = bits, first_token = token;
    }
    if (elect_one()) loaded.expect_bytes(kRows * Tile::kRowBytes * Tile::kSlabs);
    __syncwarp();
    if (row < kRows)
      load_reordered_box(tile, map, locate(origin, filled, first_token), loaded, first_row + row);
  }

  // Shifts a box so that its places with no token fall outside the map.
  JSA_DEVICE BoxOrigin locate(TileOrigin origin, uint32_t filled, int first_token) const {
    const Box& box = tensor.box;
    const int first = __ffs(filled) - 1, last = 31 - __clz(filled);
    const int bits = __ffs(box.columns) - 1, in_row = box.columns - 1;
    const int left = first & in_row, top = first >> bits;
    const int right = left ? 0 : ~last & in_row, bottom = top ? 0 : box.rows - 1 - (last >> bits);
    const int start = first_token - right * box.column_stride - bottom * box.row_stride;
    const int end =
        start + (in_row - left) * box.column_stride + (box.rows - 1 - top) * box.row_stride;
    if (!filled || end >= tensor.tokens) return {origin.head, 0, box.columns, 0};
    return {origin.head, tensor.batch(origin.batch) * tensor.tokens + start, right - left,
            bottom - top};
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
