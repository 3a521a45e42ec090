// How a producer warp fills a stage. Tokens come by TMA where they lie in order or in boxes, and
// otherwise row by row, by cp.async, into the same layout.
#pragma once

#include "cuda/hopper/tables.cuh"

namespace jsa::cuda::hopper {

// A warp starts to bring kRows places of a 16-bit tensor into L2.
template <int kRows>
JSA_DEVICE void prefetch_rows(const Tensor& tensor, TileOrigin origin) {
  const uint16_t* const start = tensor.row<uint16_t>(origin.batch, 0, origin.head);
  JSA_LOOP
  for (int row = lane(); row < kRows; row += 32) {
    const int token = tensor.address(origin.batch, origin.place + row);
    JSA_LOOP
    for (int column = 0; token >= 0 && column < tensor.width; column += 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at_token(start, tensor, token) + column));
  }
}

// A tensor and its TMA descriptor. Without kMayReorder, its tokens must be in their own order.
template <bool kMayReorder = true>
struct Operand {
  const Tensor& tensor;
  const CUtensorMap& map;

  // Fills kRows rows of the tile, from `first_row` on.
  template <typename Tile, int kRows = Tile::kRows>
  JSA_DEVICE void load(Tile& tile, TileOrigin origin, Barrier& loaded, int first_row = 0) const {
    load_when_free<Tile, kRows>(tile, origin, [&]() -> Barrier& { return loaded; }, first_row);
  }

  // `acquire()` waits until the tile is free, and returns its barrier. Addresses are looked up
  // before that wait, which hides their latency.
  template <typename Tile, int kRows = Tile::kRows, typename Acquire>
  JSA_DEVICE void load_when_free(Tile& tile, TileOrigin origin, Acquire acquire,
                                 int first_row = 0) const {
    if (!kMayReorder || !tensor.addresses) {
      Barrier& loaded = acquire();
      if (elect_one()) load_box<kRows>(tile, map, in_tensor(origin), loaded, first_row);
    } else {
      load_reordered<kRows>(tile, origin, acquire, first_row);
    }
  }

  // Starts to bring a tile into L2, for a load that cannot start yet.
  template <typename Tile>
  JSA_DEVICE void prefetch(TileOrigin origin) const {
    if (!kMayReorder || !tensor.addresses) {
      if (elect_one()) prefetch_box_to_l2<Tile>(map, in_tensor(origin));
    } else {
      prefetch_rows<Tile::kRows>(tensor, origin);
    }
  }

 private:
  JSA_DEVICE TileOrigin in_tensor(TileOrigin origin) const {
    return {tensor.batch(origin.batch), origin.place, origin.head};
  }

  template <int kRows, typename Tile, typename Acquire>
  JSA_DEVICE void load_reordered(Tile& tile, TileOrigin origin, Acquire acquire,
                                 int first_row) const {
    // Lane l knows the tokens of rows l, l + 32 and so on.
    int tokens[kRows / 32];
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i)
      tokens[i] = tensor.address(origin.batch, origin.place + 32 * i + lane());
    if (tensor.box.rows) {
      // Each lane loads one box.
      const int row = lane() * tensor.box.places();
      const BoxOrigin box = box_at(origin, tokens, row);
      Barrier& loaded = acquire();
      if (elect_one()) loaded.expect_bytes(kRows * Tile::kRowBytes * Tile::kSlabs);
      __syncwarp();
      if (row < kRows) load_reordered_box(tile, map, box, loaded, first_row + row);
    } else {
      Barrier& loaded = acquire();
      gather(tile, origin, tokens, first_row);
      loaded.expect_copies();
    }
  }

  // The box that starts at this lane's `row`.
  template <int kCount>
  JSA_DEVICE BoxOrigin box_at(TileOrigin origin, const int (&tokens)[kCount], int row) const {
    const int places = tensor.box.places();
    uint32_t filled = 0;  // a bit for each of the box's places that has a token
    int first_token = -1;
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const uint32_t bits =
          __ballot_sync(kAllLanes, tokens[i] >= 0) >> row % 32 & ~0u >> (32 - places);
      const int token = __shfl_sync(kAllLanes, tokens[i], row + __ffs(bits) - 1);
      if (row / 32 == i) filled = bits, first_token = token;
    }
    return locate(origin, filled, first_token);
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

  template <typename Tile, int kCount>
  JSA_DEVICE void gather(Tile& tile, TileOrigin origin, const int (&tokens)[kCount],
                         int first_row) const {
    constexpr int kLanesPerRow = Tile::kRowBytes / 16, kRowsAtOnce = 32 / kLanesPerRow;
    const int vector = lane() % kLanesPerRow, own_row = lane() / kLanesPerRow;
    const uint16_t* const start = tensor.row<uint16_t>(origin.batch, 0, origin.head) + 8 * vector;
    JSA_LOOP
    for (int row = own_row; row < 32; row += kRowsAtOnce) {
      const uint32_t target = tile.address(first_row + row, vector);
      JSA_UNROLL
      for (int i = 0; i < kCount; ++i) {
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
    operand.load_when_free(tiles[cursor.stage()], origin, ring.acquire_later(cursor));
    ring.commit(cursor);
    if (tables) prefetch_tables<Axis::kQuery, kTile, Tile::kRows>(p, *tables, step);
  });
}

}  // namespace jsa::cuda::hopper
