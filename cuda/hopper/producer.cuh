// How a producer warp fills a stage. Tokens that lie in order come by TMA. Those with addresses
// come row by row, by cp.async, into the same layout.
#pragma once

#include "cuda/hopper/scheduler.cuh"

namespace jsa::cuda::hopper {

// Starts to bring a tile's rows into L2, for a load that cannot start yet.
template <int kRows>
JSA_DEVICE void prefetch_rows(const Tensor& tensor, TileOrigin origin, int element_bytes) {
  const int bytes = tensor.width * element_bytes;
  const int64_t example = int64_t{tensor.batch(origin.batch)} * tensor.tokens;
  JSA_LOOP
  for (int row = lane(); row < kRows; row += 32) {
    const int token = tensor.address(origin.batch, origin.place + row);
    const char* const start = static_cast<const char*>(tensor.data) +
                              ((example + token) * tensor.heads + origin.head) * bytes;
    JSA_LOOP
    for (int offset = 0; token >= 0 && offset < bytes; offset += 128)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(start + offset));
  }
}

struct Operand {
  const Tensor& tensor;
  const CUtensorMap& map;

  // Fills kRows rows of the tile, from `first_row` on.
  template <typename Tile, int kRows = Tile::kRows>
  JSA_DEVICE void load(Tile& tile, TileOrigin origin, Barrier& loaded, int first_row = 0) const {
    if (tensor.addresses) {
      gather<kRows>(tile, origin, first_row);
      loaded.expect_copies();
    } else if (elect_one()) {
      load_box<kRows>(tile, map, in_tensor(origin), loaded, first_row);
    }
  }

  template <typename Tile>
  JSA_DEVICE void prefetch(TileOrigin origin) const {
    if (tensor.addresses) {
      prefetch_rows<Tile::kRows>(tensor, origin, /*element_bytes=*/2);
    } else if (elect_one()) {
      prefetch_box_to_l2<Tile>(map, in_tensor(origin));
    }
  }

 private:
  JSA_DEVICE TileOrigin in_tensor(TileOrigin origin) const {
    return {tensor.batch(origin.batch), origin.place, origin.head};
  }

  template <int kRows, typename Tile>
  JSA_DEVICE void gather(Tile& tile, TileOrigin origin, int first_row) const {
    constexpr int kLanesPerRow = Tile::kRowBytes / 16, kRowsAtOnce = 32 / kLanesPerRow;
    const int piece = lane() % kLanesPerRow, own_row = lane() / kLanesPerRow;
    const uint16_t* const start = tensor.row<uint16_t>(origin.batch, 0, origin.head) + 8 * piece;
    // Lane l knows the tokens of rows l, l + 32 and so on.
    int tokens[kRows / 32];
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i)
      tokens[i] = tensor.address(origin.batch, origin.place + 32 * i + lane());
    JSA_LOOP
    for (int row = own_row; row < 32; row += kRowsAtOnce) {
      const uint32_t target = tile.address(first_row + row, piece);
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const int token = __shfl_sync(kAllLanes, tokens[i], row);
        JSA_UNROLL
        for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
          start_copy_or_clear(target + Tile::offset(32 * i, column),
                              at_token(start, tensor, token) + column, token,
                              column + 8 * piece < tensor.width);
        }
      }
    }
  }
};

template <typename Tile, int kStages>
JSA_DEVICE void produce_by_key(const AttentionParams& p, Operand operand, StepQueue& steps,
                               Tile (&tiles)[kStages], Ring<kStages>& ring) {
  Cursor<kStages> place;
  steps.for_each([&](const PostedStep& step) {
    const TileOrigin origin{step.batch, step.start, p.key_head(step.head)};
    operand.load(tiles[place.stage()], origin, ring.acquire(place));
    ring.commit(place);
  });
}

}  // namespace jsa::cuda::hopper
