// Streams the tokens of a thread block's list, a step's worth at a time, wherever they lie.
#pragma once

#include "common/masking.h"
#include "cuda/device/kept.cuh"
#include "cuda/device/program.cuh"
#include "cuda/gathered/schedule.cuh"

namespace jsa::cuda::gathered {

// The streamed tokens of one iteration. Lane l of every warp holds rows l, l + 32 and so on.
template <int kRows>
struct Step {
  int tokens[kRows / 32];  // -1 for one that keeps no pair
  int slots[kRows / 32];   // of their blocks' bit masks; -1 if a block keeps every pair
  int places[kRows / 32];  // in the value layout, of their pairs with a block's first owned token
  int head;                // of the queries
  bool is_partial;         // some of its pairs are dropped
};

// With kMasked, each example has its own copy of the plan's indices. A block that the masking
// empties is -1 there, and block b is -2 - b if the masking may drop some of its pairs. By key,
// key_mask alone does not make a block partial, unless the program has sums: an excluded key spoils
// only its own row of the gradients, which is stored as zeros.
template <Axis kOwn, int kRows, bool kMasked>
class Walk {
 public:
  JSA_DEVICE Walk(const typename Side<kOwn>::Params& p, const Owned& owned,
                  const Chunks* chunks = nullptr)
      : lists_(Side<kOwn>::lists(p)), masking_(p.masking), owned_(owned), chunks_(chunks) {
    // Keys that come after every owned query are not even loaded.
    const bool ends_early = kOwn == Axis::kQuery && masking_.is_causal;
    const int end = ends_early ? owned.first_token + (1 << owned.shift) : INT32_MAX;
    last_token_ = lesser(lists_.other_tokens, end) - 1;
    head_ = owned.first_listed, last_head_ = head_ + owned.num_listed - 1;
    open_list();
    fetch();
  }

  // Skips steps that keep no pair.
  JSA_DEVICE bool next(Step<kRows>& step) {
    while (fetched_.head >= 0) {
      step = fetched_;
      bool any = false, is_partial = false;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const bool is_masked = kMasked && step.tokens[i] < -1;
        const unsigned block = is_masked ? -2 - step.tokens[i] : step.tokens[i], last = last_token_;
        const unsigned token = block << lists_.other_shift | inside(number(i) - kRows);
        bool is_kept = block <= last >> lists_.other_shift && token <= last;
        if (kOwn == Axis::kQuery && is_masked && is_kept)
          is_kept = !is_excluded(key_mask_bits(masking_, not_hoisted(owned_.batch)), token);
        step.tokens[i] = is_kept ? static_cast<int>(token) : -1;
        if (Program::kReadsPlace) step.places[i] = is_kept ? place_of(number(i) - kRows) : 0;
        any |= is_kept;
        is_partial |= !is_kept || is_masked || may_drop_pairs(step.tokens[i], step.slots[i]);
      }
      fetch();
      step.is_partial = __any_sync(kAllLanes, is_partial);
      if (__any_sync(kAllLanes, any)) return true;
    }
    return false;
  }

  // The kept entries of the fragment at `first_row`. Call it before the products take registers.
  JSA_DEVICE KeptEntries<kRows> kept(const Step<kRows>& step, int first_row) const {
    if (__builtin_expect(!step.is_partial, true)) return {};
    first_row = not_hoisted(first_row);
    const bool masks_pairs =
        kMasked && (masking_.num_matrices || masking_.ranges || masking_.query_ids ||
                    (kOwn == Axis::kKey && Program::kSums && masking_.key_mask));
    // For this thread's two rows: bit 8j + 2i + e is for its column 32i + 8j + e.
    uint32_t upper = 0, lower = 0;
    JSA_LOOP
    for (int i = 0; i < kRows / 32; ++i) {
      // The unary + selects by value. Selecting a reference would move the arrays to local memory.
      const int token = i ? +step.tokens[kRows / 32 - 1] : +step.tokens[0];
      const int slot = i ? +step.slots[kRows / 32 - 1] : +step.slots[0];
      uint32_t rows = token < 0 ? 0 : kAllRows;
      if (rows && may_drop_pairs(token, slot)) rows = kept_rows(token, slot, step.head, first_row);
      if (rows && masks_pairs) rows &= unmasked_rows(token, step.head, first_row);
      if (__all_sync(kAllLanes, rows == 0 || rows == kAllRows)) {
        const uint32_t bits = (__ballot_sync(kAllLanes, rows) >> lane() % 4 * 2 & 0x03030303)
                              << 2 * i;
        upper |= bits, lower |= bits;
        continue;
      }
      JSA_UNROLL
      for (int n = 0; n < 8; ++n) {
        const uint32_t bits =
            __shfl_sync(kAllLanes, rows, fragment_column(n / 2 * 4 + n % 2)) >> lane() / 4;
        const int place = n / 2 * 8 + n % 2 + 2 * i;
        upper |= (bits & 1) << place, lower |= (bits >> 8 & 1) << place;
      }
    }
    return {upper, lower};
  }

 private:
  static constexpr uint32_t kAllRows = 0xFFFF;

  JSA_DEVICE int inside(int number) const { return number & ((1 << lists_.other_shift) - 1); }

  JSA_DEVICE int place_of(int number) const {
    const int entry = RowWalk<>(lists_, matrix_).place_of(number >> lists_.other_shift);
    return entry << lists_.block_shift() | inside(number)
                                               << (kOwn == Axis::kKey ? owned_.shift : 0);
  }

  // The number of this lane's i-th pair in the step to be fetched.
  JSA_DEVICE int number(int i) const { return range_.begin + 32 * i + threadIdx.x % 32; }

  JSA_DEVICE void open_list() {
    matrix_ = lists_.matrix(owned_.batch, head_);
    range_ = RowWalk<>(lists_, matrix_).pairs(owned_.first_token);
    if (kOwn == Axis::kKey && chunks_->count) range_ = chunks_->taken_by(range_, owned_.chunk);
    indices_ = kMasked ? masked_indices().template of<int32_t>(not_hoisted(owned_.batch), head_)
                       : lists_.indices + matrix_ * lists_.num_entries;
  }

  JSA_DEVICE const Table& masked_indices() const { return masking_.side(kOwn).indices; }

  // Prefetches a step's block indices into `fetched_.tokens`; `next` turns them into tokens.
  JSA_DEVICE void fetch() {
    while (kOwn == Axis::kKey && range_.begin >= range_.end && head_ < last_head_) {
      ++head_;
      open_list();
    }
    fetched_.head = range_.begin < range_.end ? head_ : -1;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const int entry = number(i) >> lists_.other_shift;
      fetched_.tokens[i] = number(i) < range_.end ? __ldg(indices_ + entry) : -1;
      fetched_.slots[i] = -1;
    }
    if (lists_.slots) {
      const int32_t* const slots = lists_.slots + matrix_ * lists_.num_entries;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const int entry = number(i) >> lists_.other_shift;
        if (number(i) < range_.end)
          fetched_.slots[i] = slots[RowWalk<>(lists_, matrix_).place_of(entry)];
      }
    }
    range_.begin += kRows;
  }

  JSA_DEVICE bool may_drop_pairs(int token, int slot) const {
    const int ahead = token - owned_.first_token;
    const bool crosses = kOwn == Axis::kQuery ? ahead > 0 : ahead < (1 << owned_.shift) - 1;
    return slot >= 0 || (masking_.is_causal && crosses);
  }

  // A bit for each row of a fragment: whether the plan and is_causal keep its pair with `token`.
  JSA_DEVICE uint32_t kept_rows(int token, int slot, int query_head, int first_row) const {
    slot = lesser(slot, lists_.num_slots - 1);
    const uint32_t* const bits =
        lists_.bits +
        (lists_.matrix(not_hoisted(owned_.batch), query_head) * lists_.num_slots + slot) *
            lists_.words_per_block();
    uint32_t kept = 0;
    _Pragma("unroll 4")
    for (int row = 0; row < 16; ++row) {
      const int own = (owned_.first_row + first_row + row) & ((1 << owned_.shift) - 1);
      const int place = kOwn == Axis::kQuery ? own << lists_.other_shift | inside(token)
                                             : inside(token) << owned_.shift | own;
      const int ahead = token - owned_.first_token - own;
      const bool is_future = masking_.is_causal && (kOwn == Axis::kQuery ? ahead > 0 : ahead < 0);
      kept |= ((slot < 0 ? 1 : __ldg(bits + place / 32) >> place % 32 & 1) & !is_future) << row;
    }
    return kept;
  }

  // The same for Masking's tables. A fragment has 16 tokens of one head, or fewer of several.
  JSA_DEVICE uint32_t unmasked_rows(int token, int query_head, int first_row) const {
    constexpr Axis kStreamed = opposite(kOwn);
    const int count = lesser(1 << not_hoisted(owned_.shift), 16), batch = not_hoisted(owned_.batch);
    const int first =
        owned_.first_token + ((owned_.first_row + first_row) & ((1 << owned_.shift) - 1));
    if (first >= owned_.tokens) return 0;
    uint32_t by_token = low_bits(count), kept = 0;
    for_each_comparison<kStreamed>(
        masking_, batch, [&](auto number_of, const int32_t* own, auto keeps) {
          const int number = number_of(token);
          uint32_t bits = 0;
          if (count < 4) {
            bits = keeps(number, own[first]) | keeps(number, own[first + count - 1]) << 1;
          } else {
            _Pragma("unroll 2")
            for (int i = 0; i < count; i += 4) {
              const int4 four = __ldg(reinterpret_cast<const int4*>(own + first + i));
              bits |= (keeps(number, four.x) | keeps(number, four.y) << 1 |
                       keeps(number, four.z) << 2 | keeps(number, four.w) << 3)
                      << i;
            }
          }
          by_token &= bits;
        });
    const int heads = masking_.num_matrices ? 16 / count : 1;  // Only bit matrices vary by head.
    JSA_LOOP
    for (int i = 0; i < heads; ++i) {
      const int row = lesser(first_row + i * count, owned_.rows - owned_.first_row - 1);
      const Origin at{batch, kOwn == Axis::kKey ? query_head : owned_.head(row), token,
                      first / 32 * 32};
      const uint32_t word = kept_words<kStreamed, 1>(masking_, {nullptr, true, false}, at).word[0];
      kept |= (word >> first % 32 & by_token) << i * count;
    }
    for (int rows = heads * count; rows < 16; rows *= 2) kept |= kept << rows;
    return kept;
  }

  const RowLists& lists_;
  const Masking& masking_;
  const Owned& owned_;
  const Chunks* chunks_;
  int head_, last_head_, last_token_;
  int64_t matrix_;
  const int32_t* indices_;
  PairRange range_;
  Step<kRows> fetched_;
};

}  // namespace jsa::cuda::gathered
