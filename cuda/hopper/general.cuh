// The general kernels' engine on wgmma: see general/engine.cuh. Each consumer warpgroup holds 64
// owned rows in shared memory. A producer warpgroup streams the other operands through a ring of
// tiles, in the order of their use.
//
// Without kTf32, a float32 has two planes, and a product is three: all but low times low. Tensor
// cores truncate their sums, so the small products go first, and each step's sums start from zero.
#pragma once

#include "cuda/gathered/copies.cuh"
#include "cuda/general/backward.cuh"
#include "cuda/general/forward.cuh"
#include "cuda/general/second_order.cuh"
#include "cuda/general/tangent.cuh"
#include "cuda/hopper/shared_storage.cuh"
#include "cuda/hopper/tf32_tiles.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper {

// The largest tiles that shared memory and the registers have room for.
template <typename T, int kHeadSize, bool kTf32, typename Operands>
struct EngineShape {
  static constexpr bool kIsFloat = sizeof(T) == 4;
  static constexpr int kPlanes = kTf32 ? 1 : 2, kResultColumns = lesser(kHeadSize, 128);
  // In rows of a tile.
  static constexpr int kRoom = (kMaxSharedBytes - 1024) / (kHeadSize * sizeof(T) * kPlanes);
  static constexpr int kGroups = (Operands::kOwned + 1) * 128 <= kRoom ? 2 : 1;
  static constexpr int kStreamedRows = kRoom - Operands::kOwned * 64 * kGroups;

  JSA_INLINE static constexpr int registers(int step_rows) {
    return Operands::kResults * kResultColumns / 2 + Operands::kFragments * step_rows / 2 +
           (kPlanes - 1) * 64;
  }

  static constexpr int kStepRows =
      kHeadSize == 32 || (kStreamedRows >= 4 * 64 && registers(64) <= 160) ? 64 : 32;
  static constexpr int kSlots = lesser(kStreamedRows / kStepRows, 8);
  static constexpr int kConsumerRegisters = !kIsFloat                    ? 224
                                            : registers(kStepRows) > 128 ? 200
                                                                         : 192;
  static_assert(kSlots >= 3);

  // Float32 entries are two of a SharedTile's.
  template <int kRows>
  using Tile = SharedTile<kRows, kHeadSize * sizeof(T) / 2>;
  using Transposed = SharedTile<kPlanes == 2 ? lesser(kHeadSize, 64) : kHeadSize, 2 * kStepRows>;

  // A 16-bit tile is never transposed.
  union Slot {
    Tile<kStepRows> rows[kPlanes];
    std::conditional_t<kIsFloat, Transposed[kPlanes][kHeadSize / Transposed::kRows], char> columns;
  };

  struct Storage {
    Tile<64> owned[Operands::kOwned][kGroups][kPlanes];
    Slot slots[kSlots];
    Ring<kSlots> ring;

    JSA_DEVICE void init() { ring.init(/*readers=*/4 * kGroups, /*producers=*/128); }
  };

  using Rows = general::WorkItemRows<
      T, Operands, kStepRows, kResultColumns,
      std::conditional_t<kIsFloat, TransposedColumns, general::ColumnsInOrder>>;
};

template <typename T_, int kHeadSize, bool kTf32, typename Operands,
          typename Shape = EngineShape<T_, kHeadSize, kTf32, Operands>>
class Engine : public Shape::Rows {
  using Storage = typename Shape::Storage;
  static constexpr int kStreamed = Operands::kScored + Operands::kSummed;

 public:
  using T = T_;
  using typename Shape::Rows::Fragment;
  using typename Shape::Rows::Result;
  static constexpr int kThreads = 128 * (Shape::kGroups + 1), kOwnRows = 64 * Shape::kGroups;
  static constexpr int kStepRows = Shape::kStepRows, kResultColumns = Shape::kResultColumns;
  static constexpr int kSharedBytes = sizeof(Storage);

  // The producer's threads end in here.
  JSA_DEVICE Engine(const typename Operands::Params& p, const Schedule& schedule, int column_block)
      : Shape::Rows(p, schedule, column_block),
        shared_(shared_storage<Storage>()),
        group_(warp() / 4) {
    constexpr int kOwn = Shape::kConsumerRegisters;
    if (group_ == Shape::kGroups) {
      if (Shape::kGroups == 2)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(3 * 168 - 2 * kOwn));
      produce();
      asm volatile("exit;");
    }
    if (Shape::kGroups == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kOwn));
    JSA_UNROLL
    for (int i = 0; i < Operands::kOwned; ++i) load_owned(i);
    wait_for_own_copies();
    sync_named<128>(1 + group_);
  }

  template <typename Pairs, typename Multiply>
  JSA_DEVICE bool begin(Pairs& pairs, Multiply multiply) {
    taken_ = released_ = 0;
    multiply();
    pairs.load_kept();
    return true;
  }

  template <int kLeft, int kRight, bool kAdds = false>
  JSA_DEVICE void a_bt(Fragment& result) {
    const auto& a = shared_.owned[kLeft][group_];
    const auto& b = take(kRight).rows;
    if constexpr (!kTf32) {
      // The query's low plane is first in every pass, so that all round a logit alike.
      constexpr int kFirst = Operands::kOwn == Axis::kQuery;
      start_a_bt<T, kAdds>(result, a[kFirst], 0, b[1 - kFirst]);
      start_a_bt<T, true>(result, a[1 - kFirst], 0, b[kFirst]);
    }
    start_a_bt<T, kAdds || !kTf32>(result, a[0], 0, b[0]);
  }

  template <typename... Fragments>
  JSA_DEVICE void wait(Fragments&... fragments) {
    finish_products(fragments...);
    JSA_UNROLL
    for (int i = 0; i < kStreamed; ++i) {
      if (i >= released_ && i < taken_) shared_.ring.release(cursor_);
    }
    released_ = taken_;
  }

  template <int kRight>
  JSA_DEVICE void add_a_b(Result& sums, const Fragment& a) {
    if constexpr (!Shape::kIsFloat) {
      uint32_t packed[kStepRows / 4];
      pack<T>(packed, a);
      start_add_a_b<T>(sums, packed, take(kRight).rows[0], this->first_column_);
      wait(sums, packed);
    } else {
      uint32_t planes[Shape::kPlanes][kStepRows / 2];
      JSA_UNROLL
      for (int n = 0; n < Shape::kPlanes; ++n) {
        // The A operand has a thread's four entries by column, and a fragment by row.
        JSA_UNROLL
        for (int i = 0; i < kStepRows / 2; ++i)
          planes[n][i] = tf32_plane(a[i / 4 * 4 + i % 2 * 2 + i / 2 % 2], n);
        fence_registers(planes[n]);
      }
      add_transposed(sums, planes, take(kRight).columns);
    }
  }

 private:
  using Transposed = typename Shape::Transposed;
  using Left = const uint32_t (&)[kStepRows / 8][4];

  template <typename... Arrays>
  JSA_DEVICE static void finish_products(Arrays&... arrays) {
    wait_for_products<0>();
    (fence_registers(arrays), ...);
  }

  template <int kParts>
  JSA_DEVICE void add_transposed(Result& sums, uint32_t (&a)[1][kStepRows / 2],
                                 const Transposed (&b)[1][kParts]) {
    fence_registers(sums);
    start_a_bt<T, true>(sums, reinterpret_cast<Left>(a[0]), b[0][0]);
    wait(sums, a[0]);
  }

  template <int kParts>
  JSA_DEVICE void add_transposed(Result& sums, uint32_t (&a)[2][kStepRows / 2],
                                 const Transposed (&b)[2][kParts]) {
    constexpr int kSize = Transposed::kRows / 2;
    JSA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      float fresh[kSize];
      start_a_bt<T>(fresh, reinterpret_cast<Left>(a[1]), b[0][part]);
      start_a_bt<T, true>(fresh, reinterpret_cast<Left>(a[0]), b[1][part]);
      start_a_bt<T, true>(fresh, reinterpret_cast<Left>(a[0]), b[0][part]);
      finish_products(fresh, a[0], a[1]);
      JSA_UNROLL
      for (int i = 0; i < kSize; ++i) sums[part * kSize + i] += fresh[i];
    }
    wait();
  }

  // Waits for the step's i-th tile. `taken_` and `released_` are known at compile time.
  JSA_DEVICE const typename Shape::Slot& take(int i) {
    Cursor<Shape::kSlots> cursor = cursor_;
    JSA_UNROLL
    for (int n = 0; n < kStreamed; ++n) {
      if (n >= released_ && n < i) cursor.advance();
    }
    if (i >= taken_) shared_.ring.wait(cursor), fence_async_proxy(), taken_ = i + 1;
    return shared_.slots[cursor.stage()];
  }

  template <typename Tile>
  JSA_DEVICE static void start_copies(Tile& tile, const general::Rows& rows) {
    int tokens[Tile::kRows / 16];
    rows.find(tokens, [](int i) { return 16 * i + threadIdx.x % 128 / 8; });
    gathered::Source(rows.tensor, rows.batch).start_copies<128>(tile, tokens, rows.head);
  }

  JSA_DEVICE void load_owned(int i) {
    const general::Rows rows = this->owned(i, 64 * group_);
    if constexpr (Shape::kIsFloat) {
      FloatBlock<64> blocks[kHeadSize / 32];
      int tokens[4];
      rows.find(tokens, FloatBlock<64>::row);
      const float* const head = rows.tensor.row<float>(rows.batch, 0, rows.head);
      JSA_UNROLL
      for (int n = 0; n < kHeadSize / 32; ++n) blocks[n].start_load(rows, head, tokens, n);
      JSA_UNROLL
      for (int n = 0; n < kHeadSize / 32; ++n) blocks[n].store(shared_.owned[i][group_], n);
    } else {
      start_copies(shared_.owned[i][group_][0], rows);
    }
  }

  JSA_DEVICE void produce() {
    if constexpr (Shape::kIsFloat) {
      produce_floats();
    } else {
      while (this->next_step()) {
        JSA_UNROLL
        for (int i = 0; i < kStreamed; ++i) {
          Barrier& loaded = shared_.ring.acquire(cursor_);
          start_copies(shared_.slots[cursor_.stage()].rows[0], this->streamed(i));
          loaded.expect_copies();
          shared_.ring.commit_each(cursor_);
        }
      }
      wait_for_own_copies();
    }
  }

  // The loads that registers have room for start together, and are then stored together. Two
  // smaller batches would not overlap, since ptxas has them wait on the same scoreboard.
  JSA_DEVICE void produce_floats() {
    using Block = FloatBlock<kStepRows>;
    constexpr int kInTile = Block::units(kHeadSize), kInStep = kStreamed * kInTile;
    constexpr int kAtOnce = ceil_div(kInStep, ceil_div(kInStep, 4));
    int tokens[4];
    const auto next_step = [&] {
      if (!this->next_step()) return false;
      this->streamed(0).find(tokens, Block::row);
      return true;
    };
    for (bool more = next_step(); more;) {
      JSA_UNROLL
      for (int first = 0; first < kInStep; first += kAtOnce) {
        Block blocks[kAtOnce];
        JSA_UNROLL
        for (int n = first; n < lesser(first + kAtOnce, kInStep); ++n) {
          const general::Rows rows = this->streamed(n / kInTile);
          const float* const head = rows.tensor.row<float>(rows.batch, 0, rows.head);
          blocks[n - first].start_load(rows, head, tokens, n % kInTile);
        }
        if (first + kAtOnce >= kInStep) more = next_step();
        JSA_UNROLL
        for (int n = first; n < lesser(first + kAtOnce, kInStep); ++n) {
          if (n % kInTile == 0) shared_.ring.acquire(cursor_);
          auto& slot = shared_.slots[cursor_.stage()];
          if (n / kInTile < Operands::kScored) {
            blocks[n - first].store(slot.rows, n % kInTile);
          } else {
            blocks[n - first].store_transposed(slot.columns, n % kInTile);
          }
          if (n % kInTile == kInTile - 1) shared_.ring.commit_each(cursor_);
        }
      }
    }
  }

  Storage& shared_;
  const int group_;
  Cursor<Shape::kSlots> cursor_;
  int taken_ = 0, released_ = 0;
};

}  // namespace jsa::cuda::hopper
