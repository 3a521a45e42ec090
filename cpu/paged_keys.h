// The keys of a work item of paged attention: which it has, and a tile of them in scratch memory.
#pragma once

#include "common/paged.h"
#include "cpu/elements.h"
#include "cpu/packing.h"
#include "cpu/transpose_square.h"

namespace jsa::cpu::JSA_ISA {

struct PagedKey {
  int position, slot;
  // The key's word in the first query's row of a bit mask, or null if every query keeps the key.
  const uint32_t* bits;
};

// Calls `visit(PagedKey)` for each key that is in a page, and that some query of the item keeps.
template <typename Visit>
void for_each_key(const PagedParams& p, int batch, int head, const WorkItem& item, Visit visit) {
  const int limit = p.limit(item);
  const auto offer = [&](int position, const uint32_t* bits) {
    if (const int slot = p.slot(p.page(batch, item.sequence, position), position); slot >= 0)
      visit(PagedKey{position, slot, bits});
  };
  if (p.entry_width) {
    const int32_t* const list = p.lists.of<int32_t>(batch, head) + p.lists.index(item.block_row, 0);
    for (int n = 0; n < p.lists.columns; ++n) {
      const int64_t first = int64_t{list[n]} * p.entry_width;
      const int64_t end = lesser<int64_t>(first + p.entry_width, lesser(limit, p.listed_keys));
      for (int64_t position = greater<int64_t>(first, 0); position < end; ++position)
        offer(position, nullptr);
    }
    return;
  }

  const int32_t* const offsets = p.offsets.of<int32_t>(batch, head);
  const int block_row = p.offsets.column(item.block_row),
            end = lesser(offsets[p.offsets.column(block_row + 1)], p.runs.rows);
  for (int n = greater(offsets[block_row], 0); n < end; ++n) {
    const int32_t* const run = p.runs.of<int32_t>(batch, head) + p.runs.index(n, 0);
    const int64_t first = int64_t{greater(run[0], 0)} * kTile,
                  stop = lesser<int64_t>(first + int64_t{run[1]} * kTile, limit);
    const uint32_t* const bits = run[2] < 0 ? nullptr : p.bits_of(batch, head, item, run[2]);
    uint32_t any[kWordsPerRow] = {}, all[kWordsPerRow] = {~0u, ~0u, ~0u, ~0u};
    for (int i = 0; bits && i < item.count * kWordsPerRow; ++i)
      any[i % kWordsPerRow] |= bits[i], all[i % kWordsPerRow] &= bits[i];
    for (int64_t position = first; position < stop; ++position) {
      const int word = position % kTile / 32, bit = position % 32;
      if (all[word] >> bit & 1) {
        offer(position, nullptr);
      } else if (any[word] >> bit & 1) {
        // A key that only earlier queries have in their pattern is dropped by is_causal.
        int query = p.masking.is_causal ? greater<int>(position - item.position, 0) : 0;
        while (query < item.count && !(bits[query * kWordsPerRow + word] >> bit & 1)) ++query;
        if (query < item.count) offer(position, bits + word);
      }
    }
  }
}

// One head of the key or value pages, read as Real.
template <typename Real>
class PageReader {
 public:
  PageReader(const PagedParams& p, const Tensor& slots, const PagedParams::Pages& pages, int batch,
             int head)
      : pages_(pages),
        bytes_(pages.type == PageType::kAsQuery ? element_bytes(p.dtype) : 1),
        width_(slots.width),
        stride_(slots.token_stride() * bytes_),
        start_(static_cast<const char*>(slots.data) +
               int64_t{slots.batch(batch)} * slots.tokens * stride_ +
               int64_t{head} * slots.pitch * bytes_),
        scales_(pages.scales.row<Real>(batch, 0, head / pages.heads_per_scale)),
        convert_(pages.type == PageType::kInt8     ? convert<Int8>
                 : pages.type == PageType::kFloat8 ? convert<Float8>
                                                   : with_dtype(p.dtype, [](auto element) {
                                                       return &convert<decltype(element)>;
                                                     })) {}

  JSA_INLINE void prefetch(int slot) const {
    for (int byte = 0; byte < width_ * bytes_; byte += 64)
      __builtin_prefetch(start_ + slot * stride_ + byte, 0, 2);
  }

  JSA_INLINE void read(Real* target, int slot, int first, int count) const {
    const Real scale = scales_[slot / pages_.slots_per_scale * pages_.scales.token_stride()];
    convert_(target, start_ + slot * stride_ + first * bytes_, count, scale);
  }

 private:
  template <typename T>
  static void convert(Real* __restrict target, const void* source, int count, Real scale) {
    for (int i = 0; i < count; ++i) target[i] = static_cast<const T*>(source)[i].widen() * scale;
  }

  const PagedParams::Pages& pages_;
  const int bytes_, width_;
  const int64_t stride_;
  const char* const start_;
  const Real* const scales_;
  void (*const convert_)(Real*, const void*, int, Real);
};

// Up to kTile keys and their values, as the right operands of `multiply`.
template <typename Real>
class KeyTile {
  static constexpr int kWidth = kPanel<Real>, kSide = kLanes<Real>;

 public:
  KeyTile(const PagedParams& p, Arena& arena)
      : width_(p.key.width),
        value_width_(p.value.width),
        pitch_(ceil_div(width_, kSide) * kSide),
        stage_(arena.take<Real>(kSide * pitch_)),
        keys_(arena.take<Real>(kTile * pitch_)),
        values_(arena.take<Real>(kTile * ceil_div(value_width_, kWidth) * kWidth)) {}

  void load(const PagedKey* keys, int count, const PageReader<Real>& key,
            const PageReader<Real>& value) {
    for (int first = 0; first < count; first += kSide) {
      for (int n = first; n < lesser(first + kSide, count); ++n) {
        key.read(stage_ + (n - first) * pitch_, keys[n].slot, 0, width_);
        for (int column = 0; column < value_width_; column += kWidth)
          value.read(values(column) + n * kWidth, keys[n].slot, column,
                     lesser(kWidth, value_width_ - column));
      }
      Real* const target = this->keys(first / kWidth * kWidth) + first % kWidth;
      for (int column = 0; column < width_; column += kSide)
        transpose_square(target + column * kWidth, kWidth, stage_ + column, pitch_);
    }
  }

  // [channel, key] for a panel of keys, and [key, channel] for a panel of channels.
  Real* keys(int first_key) const { return keys_ + first_key * pitch_; }
  Real* values(int first_column) const { return values_ + first_column * kTile; }

 private:
  const int width_, value_width_, pitch_;
  Real *const stage_, *const keys_, *const values_;
};

}  // namespace jsa::cpu::JSA_ISA
