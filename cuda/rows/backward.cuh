// The backward pass of the row engine: by query, then by key. Only a program's sums take atomics.
#pragma once

#include "cuda/rows/edges.cuh"
#include "cuda/rows/gather.cuh"
#include "cuda/rows/scores.cuh"

namespace jsa::cuda::rows {

// What the backward pass has in common with its tangent: the grid, and the two gradients' sums.
template <typename Params_, typename Subwarp_, Axis kOwn>
class GradientPass {
 public:
  static constexpr bool kOwnsKey = kOwn == Axis::kKey, kHasGroups = kOwnsKey;
  static constexpr int kThreads = 128;
  using Params = Params_;
  using Subwarp = Subwarp_;
  using T = typename Subwarp::T;
  using Real = typename Subwarp::Real;
  using Scores = RowScores<Subwarp, kOwn>;
  using Item = typename Scores::Item;

  static int saved_width(const Params& p) { return p.key.width + (kOwnsKey ? p.value.width : 0); }
  JSA_DEVICE static int offset(const Params& p, int batch) {
    return Subwarp::kIsPlain || kOwnsKey ? 0 : query_offset(p, batch);
  }

  JSA_INLINE static const RowLists& lists(const Params& p) {
    return kOwnsKey ? p.by_key : p.by_query;
  }

  static Grid grid(const Params& p) {
    const Tensor& own = kOwnsKey ? p.key : p.query;
    return {p.batch, p.query.heads / own.heads, Divisor(own.heads), Divisor(own.tokens)};
  }

  JSA_DEVICE GradientPass(const Params& p, const Tables& tables, Owner owner)
      : p_(p), tables_(tables), owner_(owner) {}

  JSA_DEVICE Item look_up(typename Subwarp::Pair pair) const { return scores_.look_up(p_, pair); }

  JSA_DEVICE void finish_sums() { scores_.finish_sums(); }

  JSA_DEVICE void save(Real* chunk) const {
    Subwarp::save(chunk, gradient_, p_.key.width);
    if (kOwnsKey) Subwarp::save(chunk + p_.key.width, d_value_, p_.value.width);
  }

  JSA_DEVICE void add_saved(const Real* chunk) {
    Subwarp::add_saved(gradient_, 1, chunk, p_.key.width);
    if (kOwnsKey) Subwarp::add_saved(d_value_, 1, chunk + p_.key.width, p_.value.width);
  }

  JSA_DEVICE void store() const {
    const auto [batch, token, head] = owner_;
    const Tensor& gradient = kOwnsKey ? p_.d_key : p_.d_query;
    Subwarp::store(gradient.result_row<T>(batch, token, head), gradient.width, gradient_,
                   scores_.scale(p_));
    if (kOwnsKey) {
      Subwarp::store(p_.d_value.template result_row<T>(batch, token, head), p_.d_value.width,
                     d_value_, 1);
    }
  }

 protected:
  const Params& p_;
  const Tables& tables_;
  const Owner owner_;
  Scores scores_;
  typename Subwarp::Sums gradient_ = {}, d_value_ = {};
};

template <typename Subwarp_, Axis kOwn, bool kEdges = false>
class Backward : public GradientPass<WithEdges<RowBackwardParams, kEdges>, Subwarp_, kOwn> {
  using Base = GradientPass<WithEdges<RowBackwardParams, kEdges>, Subwarp_, kOwn>;
  using Base::d_value_, Base::gradient_, Base::kOwnsKey, Base::owner_, Base::p_, Base::scores_;

 public:
  using typename Base::Item, typename Base::Params, typename Base::Real, typename Base::Subwarp;
  using Head = typename Subwarp::Head;
  static constexpr int kRegisters = Subwarp::kRound == 1 ? 255 : 128;

  JSA_DEVICE Backward(const Params& p, const Tables& tables, Owner owner) : Base(p, tables, owner) {
    const auto [batch, token, head] = owner;
    of_scores_ = Head(kOwnsKey ? p.key : p.query, batch, head)[token];
    of_d_weights_ = Head(kOwnsKey ? p.value : p.d_out, batch, head)[token];
    if (!kOwnsKey) {
      totals_.value[0] = *p.row_max.template row<Real>(batch, token, head);
      totals_.value[1] = *p.log_sum.template row<Real>(batch, token, head);
      totals_.value[2] = Subwarp::dot(of_d_weights_, Head(p.out, batch, head)[token]) -
                         *p.d_lse.template row<Real>(batch, token, head);
    }
  }

  JSA_DEVICE void begin_head(int query_head) {
    const int head = kOwnsKey ? query_head : p_.key_head(query_head);
    first_head_ = Head(kOwnsKey ? p_.query : p_.key, owner_.batch, head);
    second_head_ = Head(kOwnsKey ? p_.d_out : p_.value, owner_.batch, head);
    all_totals_ = totals_of(query_head);
    if (kOwnsKey) asm volatile("" : "+l"(all_totals_));  // else it is recomputed in every round
    scores_ = {p_, this->tables_, owner_.batch, query_head, owner_.token};
    edge_key_.reach(p_, &Edges::key, owner_.batch, query_head);
    edge_value_.reach(p_, &Edges::value, owner_.batch, query_head);
    query_head_ = query_head;
  }

  JSA_DEVICE void gather(const Item& item) {
    first_head_.gather(first_, item.token);
    second_head_.gather(second_, item.token);
    edge_key_.gather(item), edge_value_.gather(item);
    if (kOwnsKey && item.token >= 0) totals_ = all_totals_[int64_t{item.token} * p_.query.heads];
  }

  JSA_DEVICE void absorb(const Item& item) {
    const Real product = dots(of_scores_, first_, edge_key_),
               logit = scores_.logit(p_, item, product);
    const Real dropout = scores_.survives(item) ? boost_of<Real>(p_) : 0;
    const auto [row_max, log_sum, delta, spare] = totals_.value;
    const Real weight = power_of_two((logit - row_max - log_sum) * Real(kLog2E));
    const Real of_second = item.token < 0 ? 0 : weight * dropout;
    // Both uses of `second_` come together: two rounds of rows as floats would spill.
    if (kOwnsKey) Subwarp::add(d_value_, of_second, second_);
    const Real d_weight = dots(of_d_weights_, second_, edge_value_);
    // The lse of a query whose logits are all -inf may get a cotangent of NaN.
    const bool is_dropped = Program::kChangesScores && weight == 0;
    const Real d_logit = is_dropped ? 0 : weight * (d_weight * dropout - delta);
    const Real d_score = scores_.pull_back(p_, item, product, d_logit);
    if (Program::kOnlyMeasures) return;
    const Real of_first = item.token < 0 ? 0 : d_score;
    Subwarp::add(gradient_, of_first, first_);
    if (!kOwnsKey) return edge_key_.add(gradient_, of_first);
    if constexpr (kEdges && kOwnsKey) {
      const EdgeTerm<Subwarp> of_key[] = {{of_first * scores_.scale(p_), first_}};
      add_edge_gradients(p_.features, owner_.batch, query_head_, item, of_key,
                         {of_second, second_});
    }
  }

  JSA_DEVICE void store() const {
    Base::store();
    if (!kOwnsKey && Subwarp::member() == 0)
      totals_of(owner_.head)[int64_t{owner_.token} * p_.query.heads] = totals_;
  }

 private:
  using Totals = Vector<Real, 4>;

  JSA_DEVICE Totals* totals_of(int head) const {
    return reinterpret_cast<Totals*>(p_.totals.template result_row<Real>(owner_.batch, 0, head));
  }

  // Of the owned row with the gathered ones. The edge features add to whichever are by key.
  JSA_DEVICE static Real dots(const typename Subwarp::Row& own, const typename Subwarp::Round& rows,
                              const EdgeRows<Subwarp, kEdges>& edges) {
    const Real dot = Subwarp::dots(own, rows);
    return kOwnsKey ? edges.add_dots(dot, rows) : edges.add_dots(dot, own);
  }

  typename Subwarp::Row of_scores_, of_d_weights_;
  Head first_head_, second_head_;
  const Totals* all_totals_;
  typename Subwarp::Round first_ = {}, second_ = {};
  EdgeRows<Subwarp, kEdges> edge_key_, edge_value_;
  Totals totals_ = {};
  int query_head_;
};

}  // namespace jsa::cuda::rows
