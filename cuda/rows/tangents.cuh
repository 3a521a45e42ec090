// Forward mode in the row engine: of attention, and of its backward pass.
#pragma once

#include "cuda/device/second_order.cuh"
#include "cuda/rows/backward.cuh"
#include "cuda/rows/forward.cuh"

namespace jsa::cuda::rows {

// One tensor's rows for a round: the owned token's, or the gathered ones. Zero if it has no data.
template <typename Subwarp, bool kIsOwned, bool kEdges = false>
struct Operand {
  typename Subwarp::Head head;
  std::conditional_t<kIsOwned, typename Subwarp::Row, typename Subwarp::Round> rows = {};
  EdgeRows<Subwarp, kEdges> edges;

  JSA_DEVICE void reach(const Tensor& tensor, Owner owner, int own_head) {
    head = {tensor, owner.batch, own_head};
    if constexpr (kIsOwned) rows = head[owner.token];
  }

  template <typename Item>
  JSA_DEVICE void gather(const Item& item) {
    if constexpr (!kIsOwned) head.gather(rows, item.token);
    edges.gather(item);
  }

  JSA_DEVICE void add_to(typename Subwarp::Sums& sums, typename Subwarp::Real own_weight) const {
    if constexpr (!kIsOwned) Subwarp::add(sums, own_weight, rows);
    edges.add(sums, own_weight);
  }
};

// The query, key and value with their tangents.
template <typename Subwarp, Axis kOwn, bool kEdges>
struct MovingInputs {
  using Real = typename Subwarp::Real;
  using ByQuery = Operand<Subwarp, kOwn == Axis::kQuery>;
  using ByKey = Operand<Subwarp, kOwn == Axis::kKey, kEdges>;

  ByQuery query, query_tangent;
  ByKey key, key_tangent, value, value_tangent;

  template <typename Params>
  JSA_DEVICE void reach(const Params& p, Owner owner, int head) {
    const auto by_key = [&](ByKey& operand, const Tensor& tensor, Table Edges::* features) {
      operand.reach(tensor, owner, p.key_head(head));
      operand.edges.reach(p, features, owner.batch, head);
    };
    query.reach(p.query, owner, head), query_tangent.reach(p.along.query, owner, head);
    by_key(key, p.key, &Edges::key), by_key(key_tangent, p.along.key, &Edges::key_tangent);
    by_key(value, p.value, &Edges::value);
    by_key(value_tangent, p.along.value, &Edges::value_tangent);
  }

  template <typename Item>
  JSA_DEVICE void gather(const Item& item) {
    query.gather(item), query_tangent.gather(item), key.gather(item), key_tangent.gather(item);
    value.gather(item), value_tangent.gather(item);
  }

  JSA_DEVICE static Real dots(const ByQuery& a, const ByKey& b) {
    if constexpr (kOwn == Axis::kQuery) {
      return b.edges.add_dots(Subwarp::dots(a.rows, b.rows), a.rows);
    } else {
      return b.edges.add_dots(Subwarp::dots(b.rows, a.rows), a.rows);
    }
  }

  JSA_DEVICE Real product() const { return dots(query, key); }
  JSA_DEVICE Real product_tangent() const {
    return dots(query_tangent, key) + dots(query, key_tangent);
  }
};

// lse' = sum P L', and out' = (sum P L' v - lse' out) + sum P v'.
template <typename Subwarp_, Axis, bool kEdges>
class Tangent : public QueryPass<WithEdges<RowTangentParams, kEdges>, Subwarp_> {
  using Base = QueryPass<WithEdges<RowTangentParams, kEdges>, Subwarp_>;
  using Base::owner_, Base::p_, Base::scores_;

 public:
  using typename Base::Item, typename Base::Params, typename Base::Real, typename Base::Subwarp;
  using T = typename Subwarp::T;
  static constexpr int kRegisters = Subwarp::kRound == 1 || kEdges ? 255
                                    : sizeof(T) == 2               ? 168
                                                                   : 128;

  static int saved_width(const Params& p) { return kSums * p.value.width + 1; }

  JSA_DEVICE Tangent(const Params& p, const Tables& tables, Owner owner)
      : Base(p, tables, owner),
        statistics_(Statistics<Real>::of(p, owner.batch, owner.token, owner.head)) {}

  JSA_DEVICE void begin_head(int head) { inputs_.reach(p_, owner_, head); }
  JSA_DEVICE void gather(const Item& item) { inputs_.gather(item); }

  JSA_DEVICE void absorb(const Item& item) {
    const Real product = inputs_.product(), scale = scores_.scale(p_);
    const Real direction = rounded_product(inputs_.product_tangent(), scale);
    const cuda::Pair at = scores_.pair(item);
    const Real weight =
        item.token < 0 ? 0
                       : saved_weight(at, product, scale, statistics_.row_max, statistics_.log_sum);
    const Real moved = weighted(
        weight, Program::derivative(at, product, scale, direction, static_cast<Real*>(nullptr)));
    const Real dropout = scores_.survives(item) ? boost_of<Real>(p_) : 0;
    d_lse_ += moved;
    inputs_.value.add_to(sums_[0], moved * dropout);
    inputs_.value_tangent.add_to(sums_[1], weight * dropout);
    if (kSums == 3) inputs_.value.add_to(sums_[kSums - 1], weight * dropout);
  }

  JSA_DEVICE void finish_sums() {
    d_lse_ = Subwarp::over_pairs(d_lse_, [](Real a, Real b) { return a + b; });
  }

  JSA_DEVICE void save(Real* chunk) const {
    const int width = p_.value.width;
    JSA_UNROLL
    for (int n = 0; n < kSums; ++n) Subwarp::save(chunk + n * width, sums_[n], width);
    if (Subwarp::member() == 0) chunk[kSums * width] = d_lse_;
  }

  JSA_DEVICE void add_saved(const Real* chunk) {
    const int width = p_.value.width;
    JSA_UNROLL
    for (int n = 0; n < kSums; ++n) Subwarp::add_saved(sums_[n], 1, chunk + n * width, width);
    d_lse_ += chunk[kSums * width];
  }

  JSA_DEVICE void store() {
    const auto row_of = [&](const Tensor& result) {
      return result.result_row<Real>(owner_.batch, owner_.token, owner_.head);
    };
    const auto out = typename Subwarp::Head(p_.out, owner_.batch, owner_.head)[owner_.token];
    // Where one key has all the weight, the difference is then exactly 0, however large L' is.
    JSA_UNROLL
    for (int i = 0; i < Subwarp::kSize; ++i)
      sums_[1][i] += sums_[0][i] - rounded_product(d_lse_, out[i]);
    Subwarp::store(row_of(p_.d_out), p_.out.width, sums_[1], 1);
    if (kSums == 3) Subwarp::store(row_of(p_.wide_out), p_.out.width, sums_[kSums - 1], 1);
    if (Subwarp::member() == 0) *row_of(p_.d_lse) = d_lse_;
  }

 private:
  static constexpr int kSums = sizeof(T) == 2 ? 3 : 2;  // the third is Tangents::wide_out

  const Statistics<Real> statistics_;
  MovingInputs<Subwarp, Axis::kQuery, kEdges> inputs_;
  typename Subwarp::Sums sums_[kSums] = {};
  Real d_lse_ = 0;  // until finish_sums, of this lane's pairs only
};

// cuda/device/second_order.cuh has the mathematics.
template <typename Subwarp_, Axis kOwn, bool kEdges>
class BackwardTangent
    : public GradientPass<WithEdges<RowSecondOrderParams, kEdges>, Subwarp_, kOwn> {
  using Base = GradientPass<WithEdges<RowSecondOrderParams, kEdges>, Subwarp_, kOwn>;
  using Base::d_value_, Base::gradient_, Base::kOwnsKey, Base::owner_, Base::p_, Base::scores_;

 public:
  using typename Base::Item, typename Base::Params, typename Base::Real, typename Base::Subwarp;
  static constexpr int kRegisters = Subwarp::kRound == 1 || kEdges ? 255 : 168;

  JSA_DEVICE BackwardTangent(const Params& p, const Tables& tables, Owner owner)
      : Base(p, tables, owner) {}

  JSA_DEVICE void begin_head(int head) {
    inputs_.reach(p_, owner_, head);
    d_out_.reach(p_.d_out, owner_, head);
    scores_ = {p_, this->tables_, owner_.batch, head, owner_.token};
    all_totals_ = p_.totals.template row<Real>(owner_.batch, 0, head), query_head_ = head;
    if (!kOwnsKey) totals_.load(all_totals_, p_.totals, owner_.token);
  }

  JSA_DEVICE void gather(const Item& item) {
    inputs_.gather(item), d_out_.gather(item);
    if (kOwnsKey) totals_.load(all_totals_, p_.totals, item.token);
  }

  JSA_DEVICE void absorb(const Item& item) {
    const Real product = inputs_.product(), scale = scores_.scale(p_), boost = boost_of<Real>(p_);
    const Real d_weight = inputs_.dots(d_out_, inputs_.value);
    const Real d_tangent = inputs_.dots(d_out_, inputs_.value_tangent);
    const bool survives = scores_.survives(item);
    const PairTangents<Real> pair(scores_.pair(item), item.token >= 0, scale, boost, totals_,
                                  product, inputs_.product_tangent(), survives ? d_weight : 0,
                                  survives ? d_tangent : 0);
    scores_.take_terms(p_, item, product, pair.terms);
    if (Program::kOnlyMeasures) return;
    if constexpr (kOwnsKey) {
      const Real of_d_out = survives ? pair.weight_tangent * boost : 0;
      inputs_.query.add_to(gradient_, pair.d_score_tangent);
      inputs_.query_tangent.add_to(gradient_, pair.d_score);
      d_out_.add_to(d_value_, of_d_out);
      if constexpr (kEdges) {
        const EdgeTerm<Subwarp> of_key[] = {{pair.d_score_tangent * scale, inputs_.query.rows},
                                            {pair.d_score * scale, inputs_.query_tangent.rows}};
        add_edge_gradients(p_.features, owner_.batch, query_head_, item, of_key,
                           {of_d_out, d_out_.rows});
      }
    } else {
      inputs_.key.add_to(gradient_, pair.d_score_tangent);
      inputs_.key_tangent.add_to(gradient_, pair.d_score);
    }
  }

 private:
  MovingInputs<Subwarp, kOwn, kEdges> inputs_;
  Operand<Subwarp, !kOwnsKey> d_out_;
  const Real* all_totals_;
  QueryTotals<Real> totals_;
  int query_head_;
};

}  // namespace jsa::cuda::rows
