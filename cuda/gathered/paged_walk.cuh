// Streams the keys of one task (split_keys.cuh), and finds their slots in the page table.
#pragma once

#include "cuda/gathered/split_keys.cuh"
#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// Its `tokens` are the keys' positions in their sequence.
template <int kRows>
struct PagedStep : Step<kRows> {
  int addresses[kRows / 32];  // slots of the cache, or -1
  int start;                  // in a tile plan, the first key's position
  TileMask mask;
};

// The runs of tiles that a unit reaches. A list counts as one run, whose tiles hold its entries.
class UnitRuns {
 public:
  JSA_DEVICE UnitRuns(const PagedParams& p, const Unit& unit) : p_(p), unit_(unit) {
    if (p.entry_width) return;
    const int32_t* const offsets = p.offsets.of<int32_t>(unit.batch, unit.first_head);
    const int block_row = p.offsets.column(unit.item.block_row);
    next_ = greater(offsets[block_row], 0);
    end_ = lesser(offsets[p.offsets.column(block_row + 1)], p.runs.rows);
  }

  // How many keys there are, by position or in the list.
  JSA_DEVICE int limit() const {
    const int limit = p_.limit(unit_.item);
    return p_.entry_width && limit > 0 ? p_.lists.columns * p_.entry_width : limit;
  }

  // The run is clamped, so that its tiles, its slot and its codes exist.
  JSA_DEVICE bool next(Run& run) {
    if (next_ >= end_) return false;
    const int tiles = ceil_div(limit(), kTile), number = next_++;
    run = {0, tiles, -1, 0};
    if (p_.entry_width) return true;
    run = reinterpret_cast<const Run*>(p_.runs.of<int32_t>(unit_.batch, unit_.first_head))[number];
    run.first = lesser(greater(run.first, 0), tiles);
    run.count = lesser(greater(run.count, 0), tiles - run.first);
    run.slot = lesser(run.slot, p_.bits.rows - 1);
    if (const Table& codes = p_.masking.by_query.codes) {
      run.number = codes.column(run.number);
      run.count = lesser(run.count, codes.columns - run.number);
    }
    return true;
  }

  // Each listed tile's TileCode, or null.
  JSA_DEVICE const uint8_t* codes() const {
    const Table& codes = p_.masking.by_query.codes;
    return codes ? codes.of<uint8_t>(not_hoisted(unit_.batch), unit_.first_head) : nullptr;
  }

 private:
  const PagedParams& p_;
  const Unit& unit_;
  int next_ = 0, end_ = 1;
};

// The counterpart of Walk.
template <int kRows>
class PagedWalk {
 public:
  JSA_DEVICE PagedWalk(const PagedParams& p, const OwnedQueries& owned)
      : p_(p),
        owned_(owned),
        runs_(p, owned),
        limit_(runs_.limit()),
        tile_(owned.task.split),
        pages_(p.page_table ? p.page_table.of<int32_t>(owned.batch) +
                                  p.page_table.index(owned.item.sequence, 0)
                            : nullptr) {
    fetched_.start = -kRows, fetched_.head = owned.first_head, fetched_.mask = {};
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) fetched_.tokens[i] = fetched_.addresses[i] = -1;
  }

  // Skips steps that keep no pair, such as the one that the walk starts with.
  JSA_DEVICE bool next(PagedStep<kRows>& step) {
    while (fetched_.head >= 0) {
      step = fetched_;
      bool any = false, is_partial = step.mask.plan_bits || step.mask.by_pair;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const unsigned page = step.addresses[i], position = greater(step.tokens[i], 0);
        const bool is_listed =
            (step.tokens[i] >= 0) & (page < unsigned(p_.key.tokens / p_.page_size));
        const int within = page * p_.page_size.value() + int(position) % p_.page_size;
        const int slot = step.addresses[i] = is_listed ? within : -1;
        step.tokens[i] = is_listed ? step.tokens[i] : -1;
        any |= slot >= 0;
        is_partial |= unsigned(step.tokens[i]) > last_kept(0);
      }
      fetch();
      step.is_partial = __any_sync(kAllLanes, is_partial);
      if (__any_sync(kAllLanes, any)) return true;
    }
    return false;
  }

  JSA_DEVICE KeptEntries<kRows> kept(const PagedStep<kRows>& step, int first_row) const {
    if (__builtin_expect(!step.is_partial, true)) return {};
    Words<kRows / 32> words[2];
    int queries[2];
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = not_hoisted(first_row) + fragment_row(half);
      queries[half] = lesser(owned_.query(row), owned_.item.count - 1);
      words[half] = kept_words_of(step, queries[half], owned_.head(row), step.mask);
    }
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const uint32_t present = __ballot_sync(kAllLanes, step.tokens[i] >= 0);
      words[0].word[i] &= present, words[1].word[i] &= present;
    }
    KeptEntries<kRows> kept(words);
    if (p_.entry_width && p_.masking.is_causal && owned_.item.count > 1) {
      kept.narrow([&](int i) {
        const unsigned position = __shfl_sync(kAllLanes, step.tokens[i / 16], fragment_column(i));
        return position <= last_kept(queries[half_of(i)]);
      });
    }
    if (step.mask.by_pair && p_.masking.query_ids) {
      const int32_t* const own = p_.masking.query_ids.of<int32_t>(owned_.batch) + owned_.item.first;
      const int32_t* const keys = p_.masking.key_ids.of<int32_t>(owned_.batch) + step.start;
      const int ids[] = {own[queries[0]], own[queries[1]]};
      kept.narrow([&](int i) { return ids[half_of(i)] == __ldg(keys + fragment_column(i)); });
    }
    return kept;
  }

 private:
  // As an unsigned number, a position of -1 is above it.
  JSA_DEVICE unsigned last_kept(int query) const {
    return p_.masking.is_causal ? owned_.item.position + query : INT32_MAX;
  }

  JSA_DEVICE Words<kRows / 32> kept_words_of(const PagedStep<kRows>& step, int query, int head,
                                             const TileMask& mask) const {
    const Origin at{not_hoisted(owned_.batch), head, owned_.item.position + query, step.start};
    return kept_words<Axis::kQuery, kRows / 32>(p_.masking, mask, at);
  }

  // Moves to the task's next live tile. The lanes look at 32 of its tiles' codes at once.
  JSA_DEVICE bool next_tile() {
    const int splits = owned_.task.splits;
    while (true) {
      if (__builtin_expect(tile_ >= end_tile_, false)) {
        if (!next_run()) return false;
      } else if (!p_.masking.by_query.codes) {
        break;
      } else {
        const int own = tile_ + lane() * splits;
        const int code = own < end_tile_ ? __ldg(runs_.codes() + own + to_number_) : kWhole;
        const int skipped = __clz(__brev(__ballot_sync(kAllLanes, code != kDead)));
        fetched_.mask.by_pair = __shfl_sync(kAllLanes, code, skipped) != kWhole;
        tile_ += skipped * splits;
        if (skipped < 32 && tile_ < end_tile_) break;
      }
    }
    fetched_.start = tile_ * kTile, tile_ += splits;
    return true;
  }

  // The turns of the splits go on from one run to the next.
  JSA_DEVICE bool next_run() {
    Run run;
    if (!runs_.next(run)) return false;
    tile_ += run.first - end_tile_, end_tile_ = run.first + run.count;
    to_number_ = run.number - run.first;
    const uint32_t* const bits =
        run.slot < 0 ? nullptr
                     : p_.bits.of<uint32_t>(not_hoisted(owned_.batch), owned_.first_head) +
                           int64_t{run.slot} * (kTile * kWordsPerRow);
    fetched_.mask = {bits, Program::kKeeps, p_.masking.is_causal && !p_.entry_width};
    return true;
  }

  // Prefetches a step's pages into `fetched_.addresses`; `next` turns them into slots.
  JSA_DEVICE void fetch() {
    fetched_.start += kRows;
    if ((fetched_.start % kTile == 0 || fetched_.start >= limit_) && !next_tile()) {
      fetched_.head = -1;
      return;
    }
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const int number = fetched_.start + 32 * i + threadIdx.x % 32;
      fetched_.tokens[i] = number < limit_ ? number : -1;
    }
    if (__builtin_expect(p_.entry_width || fetched_.mask.plan_bits || fetched_.mask.by_pair,
                         false)) {
      JSA_UNROLL
      for (int& token : fetched_.tokens)
        token = p_.entry_width && token >= 0 ? listed(token) : token;
      if (!p_.entry_width) drop_unwanted_keys();
    }
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      fetched_.addresses[i] = 0;
      if (pages_)
        fetched_.addresses[i] = __ldg(pages_ + greater(fetched_.tokens[i], 0) / p_.page_size);
    }
  }

  // An entry's width is a power of two.
  JSA_DEVICE int listed(int number) const {
    const int32_t* const lists = p_.lists.of<int32_t>(owned_.batch, owned_.first_head);
    const int shift = __ffs(p_.entry_width) - 1;
    const int64_t block = __ldg(lists + p_.lists.index(owned_.item.block_row, number >> shift));
    const int64_t position = block * p_.entry_width + (number & (p_.entry_width - 1));
    return position >= 0 && position < lesser(p_.limit(owned_.item), p_.listed_keys) ? position
                                                                                     : -1;
  }

  // A key that key_mask excludes, or that the pattern keeps for no query, may hold NaN.
  JSA_DEVICE void drop_unwanted_keys() {
    const TileMask of_plan{fetched_.mask.plan_bits, false, fetched_.mask.diagonal};
    Words<kRows / 32> wanted = {};
    JSA_LOOP
    for (int query = threadIdx.x % 32; query < owned_.item.count; query += 32) {
      const auto words = kept_words_of(fetched_, query, owned_.first_head, of_plan);
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) wanted.word[i] |= words.word[i];
    }
    const uint32_t* const key_mask = key_mask_bits(p_.masking, not_hoisted(owned_.batch));
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      uint32_t word = __reduce_or_sync(kAllLanes, wanted.word[i]);
      if (key_mask) word &= key_mask[fetched_.start / 32 + i];
      if (!(word >> threadIdx.x % 32 & 1)) fetched_.tokens[i] = -1;
    }
  }

  const PagedParams& p_;
  const OwnedQueries& owned_;
  UnitRuns runs_;
  const int limit_;
  int tile_, end_tile_ = 0, to_number_ = 0;
  const int32_t* const pages_;  // the sequence's, or null for page 0 alone
  PagedStep<kRows> fetched_;
};

}  // namespace jsa::cuda::gathered
