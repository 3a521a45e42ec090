// Chooses keys: a task is some queries of one key head. Keys lie along the lanes, so the sum over
// a group's heads needs no work across lanes.
#pragma once

#include "cpu/best_keys.h"

namespace jsa::cpu::JSA_ISA {

template <typename T>
class Selection {
  using Real = typename T::Real;
  using Best = BestKeys<Real>;
  using Rank = typename Best::Rank;
  using Ranks = typename Best::Ranks;
  static constexpr int kWidth = kPanel<Real>;
  // A row is one query under one head. A task's rows stay in L2, and a product's results in L1.
  static constexpr int kNumbersPerTask = 1 << 17, kQueriesPerTask = 256, kRowsPerProduct = 48;

 public:
  static Tasks<SelectionParams> tasks(const SelectionParams& p) {
    Arena arena;
    const int tasks_per_head = ceil_div(p.query.tokens, Selection(p, arena).most_queries_);
    return {int64_t{p.batch} * p.key.heads * tasks_per_head, arena.used(),
            [](const SelectionParams& p, int64_t task, void* scratch) {
              Arena arena(scratch);
              Selection(p, arena).run(task);
            }};
  }

 private:
  Selection(const SelectionParams& p, Arena& arena)
      : p_(p),
        group_(p.query.heads / p.key.heads),
        most_queries_(greater(lesser(kNumbersPerTask / p.key.width / group_, kQueriesPerTask), 1)),
        count_(lesser(p.chosen.columns, p.key.tokens)),
        keys_(arena, p.dtype, p.key.width),
        rows_(arena.take<Real>(int64_t{most_queries_} * group_ * p.key.width)),
        weights_(arena.take<Real>(most_queries_ * group_)),
        tops_(arena.take<Real>(int64_t{most_queries_} * group_ * kLanes<Real>)),
        sums_(arena.take<Real>(int64_t{most_queries_} * group_ * kLanes<Real>)),
        scores_(arena.take<Real>(int64_t{greater(group_, kRowsPerProduct)} * kWidth)),
        kept_(arena.take<Rank>(kRowsPerProduct * kWidth)),
        best_(arena.take<Best>(most_queries_)),
        best_ranks_(arena.take<Rank>(int64_t{most_queries_} * Best::capacity(count_))),
        best_keys_(arena.take<int32_t>(int64_t{most_queries_} * Best::capacity(count_))) {}

  void run(int64_t task) {
    const int tasks_per_head = ceil_div(p_.query.tokens, most_queries_);
    batch_ = task / tasks_per_head / p_.key.heads, key_head_ = task / tasks_per_head % p_.key.heads;
    // Under a causal mask the last queries take longest, so they start first.
    first_query_ = (tasks_per_head - 1 - task % tasks_per_head) * most_queries_;
    queries_ = lesser(most_queries_, p_.query.tokens - first_query_);
    load_queries();

    if (p_.activation == Activation::kSoftmax) {
      normalize();
      choose([&](int row, Vector<Real> score) { return exponential<Real>(score - top(row)); });
    } else if (p_.activation == Activation::kRelu) {
      choose([](int, Vector<Real> score) { return score < 0 ? Vector<Real>{} : score; });
    } else {
      choose([](int, Vector<Real> score) { return score; });
    }
  }

  void load_queries() {
    for (int row = 0; row < queries_ * group_; ++row) {
      const int token = first_query_ + row / group_, head = key_head_ * group_ + row % group_;
      const T* const source = p_.query.row<T>(batch_, token, head);
      Real* __restrict const target = rows_ + int64_t{row} * p_.key.width;
      for (int i = 0, width = p_.key.width; i < width; ++i) target[i] = source[i].widen();
      weights_[row] = p_.weights.of<Real>(batch_, head)[p_.weights.index(token, 0)];
    }
  }

  // Finds each row's largest score, and divides its weight by its softmax's denominator.
  void normalize() {
    const int rows = queries_ * group_;
    for (int row = 0; row < rows; ++row) top(row) = splat(kLowest<Real>), sum(row) = Vector<Real>{};
    for_each_panel([&](int query, int, const Real* scores, const Rank* kept) {
      for (int row = query * group_; row < (query + 1) * group_; ++row, scores += kWidth) {
        Vector<Real> logits[kPanelVectors], highest = top(row);
        JSA_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          logits[v] =
              flags(kept, v) ? vector_at(scores + v * kLanes<Real>) : splat<Real>(-kInfinity);
          highest = logits[v] > highest ? logits[v] : highest;
        }
        Vector<Real> total = sum(row) * exponential<Real>(top(row) - highest);
        JSA_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) total += exponential<Real>(logits[v] - highest);
        top(row) = highest, sum(row) = total;
      }
    });
    for (int row = 0; row < rows; ++row) {
      Real highest = kLowest<Real>, total = 0;
      for (int lane = 0; lane < kLanes<Real>; ++lane) highest = greater(highest, top(row)[lane]);
      const Vector<Real> terms = sum(row) * exponential<Real>(top(row) - highest);
      for (int lane = 0; lane < kLanes<Real>; ++lane) total += terms[lane];
      top(row) = splat(highest), weights_[row] /= total;
    }
  }

  template <typename Activate>
  void choose(Activate activate) {
    for (int64_t query = 0; query < queries_; ++query) {
      const int64_t first = query * Best::capacity(count_);
      best_[query] = Best(count_, best_ranks_ + first, best_keys_ + first);
    }
    for_each_panel([&](int query, int first_key, const Real* scores, const Rank* kept) {
      Vector<Real> totals[kPanelVectors] = {};
      for (int row = query * group_; row < (query + 1) * group_; ++row, scores += kWidth) {
        JSA_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          totals[v] += weights_[row] * activate(row, vector_at(scores + v * kLanes<Real>));
      }
      Rank ranks[kWidth];
      JSA_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Ranks own = flags(kept, v) ? Best::ranks_of(totals[v]) : Ranks{} + Best::kDropped;
        std::memcpy(ranks + v * kLanes<Real>, &own, sizeof(own));
      }
      best_[query].add(ranks, first_key);
    });
    int32_t* const chosen = p_.chosen.of<int32_t>(batch_, key_head_);
    for (int query = 0; query < queries_; ++query)
      best_[query].store(chosen + p_.chosen.index(first_query_ + query, 0), p_.chosen.columns);
  }

  // Calls `visit(query, first key, scores[head, key], kept[key])` where a query keeps any key.
  template <typename Visit>
  void for_each_panel(Visit visit) {
    int begin = p_.key.tokens, end = 0;
    for (int query = 0; query < queries_; ++query)
      begin = lesser(begin, bound(0, query)), end = greater(end, bound(1, query));
    const int together = greater(kRowsPerProduct / group_, 1);
    const Real scale = *p_.scale.of<Real>(batch_);
    for (int first_key = begin / kWidth * kWidth, loaded = -1; first_key < end;
         first_key += kWidth) {
      read_masking(first_key);
      for (int first = 0; first < queries_; first += together) {
        const int count = lesser(together, queries_ - first);
        const uint64_t live = mark_kept(first, count, first_key);
        if (!live) continue;
        if (const int tile = first_key / kTile; tile != loaded)
          keys_.load(p_.key, {batch_, (loaded = tile) * kTile, key_head_});
        const Real* const rows = rows_ + int64_t{first} * group_ * p_.key.width;
        multiply<Into::kOverwrite>(scores_, {rows, p_.key.width, 1}, keys_.panel(first_key % kTile),
                                   count * group_, p_.key.width);
        // Not fused with the softmax's subtraction, so that a row's largest score cancels exactly.
        for (int i = 0; i < count * group_ * kWidth; i += kLanes<Real>)
          vector_at(scores_ + i) *= scale;
        for (int n = 0; n < count; ++n) {
          if (live >> n & 1)
            visit(first + n, first_key, scores_ + n * group_ * kWidth, kept_ + n * kWidth);
        }
      }
    }
  }

  void read_masking(int first_key) {
    const int32_t* const ids = p_.key_ids.of<int32_t>(batch_, key_head_);
    const uint8_t* const mask = p_.key_mask.of<uint8_t>(batch_, key_head_);
    for (int lane = 0; lane < kWidth; ++lane) {
      key_ids_[lane] = ids[p_.key_ids.column(first_key + lane)];
      key_mask_[lane] = mask[p_.key_mask.column(first_key + lane)] != 0;
    }
  }

  // Fills kept_. Returns a bit for each of these queries that keeps any key of the panel.
  uint64_t mark_kept(int first, int count, int first_key) {
    const int32_t* const ids = p_.query_ids.of<int32_t>(batch_, key_head_);
    uint64_t live = 0;
    for (int n = 0; n < count; ++n) {
      const int begin = bound(0, first + n) - first_key, end = bound(1, first + n) - first_key;
      const int id = ids[p_.query_ids.column(first_query_ + first + n)];
      Rank* __restrict const kept = kept_ + n * kWidth;
      int any = 0;
      for (int lane = 0; lane < kWidth; ++lane) {
        const int keeps = (lane >= begin) & (lane < end) & (key_ids_[lane] == id) & key_mask_[lane];
        kept[lane] = keeps, any |= keeps;
      }
      live |= uint64_t(any) << n;
    }
    return live;
  }

  // A query's first key for `side` 0, and the one after its last for 1.
  int bound(int side, int query) const {
    const int32_t* const ranges = p_.ranges.of<int32_t>(batch_, key_head_);
    return lesser(greater(ranges[p_.ranges.index(side, first_query_ + query)], 0), p_.key.tokens);
  }

  JSA_INLINE static Ranks flags(const Rank* kept, int vector) {
    Ranks flags;
    std::memcpy(&flags, kept + vector * kLanes<Real>, sizeof(flags));
    return flags;
  }

  Vector<Real>& top(int row) const { return vector_at(tops_ + row * kLanes<Real>); }
  Vector<Real>& sum(int row) const { return vector_at(sums_ + row * kLanes<Real>); }

  const SelectionParams& p_;
  const int group_, most_queries_, count_;
  int batch_ = 0, key_head_ = 0, first_query_ = 0, queries_ = 0;
  PanelTile<Real> keys_;
  Real *const rows_, *const weights_, *const tops_, *const sums_, *const scores_;
  Rank* const kept_;
  Best* const best_;
  Rank* const best_ranks_;
  int32_t* const best_keys_;
  int32_t key_ids_[kWidth], key_mask_[kWidth];
};

}  // namespace jsa::cpu::JSA_ISA
