// The forward pass of the row engine.
#pragma once

#include "cuda/rows/edges.cuh"
#include "cuda/rows/gather.cuh"
#include "cuda/rows/scores.cuh"

namespace jsa::cuda::rows {

// What the forward pass has in common with its tangent: a subwarp for each query and head.
template <typename Params_, typename Subwarp_>
class QueryPass {
 public:
  static constexpr bool kHasGroups = false;
  static constexpr int kThreads = 128;
  using Params = Params_;
  using Subwarp = Subwarp_;
  using Real = typename Subwarp::Real;
  using Scores = RowScores<Subwarp, Axis::kQuery>;
  using Item = typename Scores::Item;

  JSA_DEVICE static int offset(const Params& p, int batch) {
    return Subwarp::kIsPlain ? 0 : query_offset(p, batch);
  }
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_query; }

  static Grid grid(const Params& p) {
    return {p.batch, 1, Divisor(p.query.heads), Divisor(p.query.tokens)};
  }

  JSA_DEVICE QueryPass(const Params& p, const Tables& tables, Owner owner)
      : p_(p), owner_(owner), scores_(p, tables, owner.batch, owner.head, owner.token) {}

  JSA_DEVICE Item look_up(typename Subwarp::Pair pair) const { return scores_.look_up(p_, pair); }

 protected:
  const Params& p_;
  const Owner owner_;
  const Scores scores_;
};

template <typename Subwarp_, Axis = Axis::kQuery, bool kEdges = false>
class Forward : public QueryPass<WithEdges<RowParams, kEdges>, Subwarp_> {
  using Base = QueryPass<WithEdges<RowParams, kEdges>, Subwarp_>;
  using Base::owner_, Base::p_, Base::scores_;

 public:
  using typename Base::Item, typename Base::Params, typename Base::Real, typename Base::Subwarp;
  using T = typename Subwarp::T;
  using Head = typename Subwarp::Head;
  static constexpr int kRegisters = Subwarp::kRound == 1           ? 255
                                    : Subwarp::kIsPlain && !kEdges ? 80
                                                                   : 128;

  static int saved_width(const Params& p) { return p.value.width + 2; }

  JSA_DEVICE static bool is_wanted(const RowParams& p, Owner owner) {
    if (p.renews_above == 0) return true;
    return fabs(*p.row_max.result_row<Real>(owner.batch, owner.token, owner.head)) > p.renews_above;
  }

  JSA_DEVICE Forward(const Params& p, const Tables& tables, Owner owner)
      : Base(p, tables, owner), query_(Head(p.query, owner.batch, owner.head)[owner.token]) {}

  JSA_DEVICE void begin_head(int head) {
    keys_ = Head(p_.key, owner_.batch, p_.key_head(head));
    values_ = Head(p_.value, owner_.batch, p_.key_head(head));
    edge_key_.reach(p_, &Edges::key, owner_.batch, head);
    edge_value_.reach(p_, &Edges::value, owner_.batch, head);
  }

  JSA_DEVICE void gather(const Item& item) {
    keys_.gather(key_, item.token);
    values_.gather(value_, item.token);
    edge_key_.gather(item), edge_value_.gather(item);
  }

  JSA_DEVICE void absorb(const Item& item) {
    const Real product = edge_key_.add_dots(Subwarp::dots(query_, key_), query_);
    const Real logit = scores_.logit(p_, item, product);
    const Real score = item.token < 0 ? -INFINITY : logit;
    // Online softmax. Any shift near the maximum will do, so most rounds need no rescaling.
    if (__any_sync(kAllLanes, score - shift_ > kHeadroom)) {
      const Real top = Subwarp::over_pairs(score, [](Real a, Real b) { return fmax(a, b); });
      raise_shift(top - shift_ > kHeadroom ? top : shift_);
    }
    const Real weight = weight_of(score);
    total_ += weight;
    const Real surviving = scores_.survives(item) ? weight : 0;
    Subwarp::add(out_, surviving, value_);
    edge_value_.add(out_, surviving);
  }

  JSA_DEVICE void finish_sums() {
    total_ = Subwarp::over_pairs(total_, [](Real a, Real b) { return a + b; });
  }

  JSA_DEVICE void save(Real* chunk) const {
    Subwarp::save(chunk, out_, p_.value.width);
    if (Subwarp::member() == 0) chunk[p_.value.width] = shift_, chunk[p_.value.width + 1] = total_;
  }

  JSA_DEVICE void add_saved(const Real* chunk) {
    raise_shift(fmax(shift_, chunk[p_.value.width]));
    const Real weight = weight_of(chunk[p_.value.width]);
    total_ += weight * chunk[p_.value.width + 1];
    Subwarp::add_saved(out_, weight, chunk, p_.value.width);
  }

  JSA_DEVICE void store() const {
    const auto [batch, token, head] = owner_;
    const RowResult<Real> result(p_, batch, token, head, shift_, total_);
    if (Subwarp::member() == 0) result.store_statistics(p_, batch, token, head);
    if (p_.renews_above > 0) return;
    Subwarp::store(p_.out.template result_row<T>(batch, token, head), p_.out.width, out_,
                   result.factor);
  }

 private:
  static constexpr Real kHeadroom = Program::kTakesMaximum ? 0 : 3;

  JSA_DEVICE Real weight_of(Real score) const {
    return power_of_two((score - shift_) * Real(kLog2E));
  }

  JSA_DEVICE void raise_shift(Real shift) {
    const Real correction = power_of_two((shift_ - shift) * Real(kLog2E));
    shift_ = shift;
    total_ *= correction;
    JSA_UNROLL
    for (int i = 0; i < Subwarp::kSize; ++i) out_[i] *= correction;
  }

  const typename Subwarp::Row query_;
  Head keys_, values_;
  typename Subwarp::Round key_ = {}, value_ = {};
  EdgeRows<Subwarp, kEdges> edge_key_, edge_value_;
  Real shift_ = kLowest<Real>, total_ = 0;  // until finish_sums, of this lane's pairs only
  typename Subwarp::Sums out_ = {};
};

}  // namespace jsa::cuda::rows
