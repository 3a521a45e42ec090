// The forward pass of the row engine.
#pragma once

#include "cuda/rows/gather.cuh"
#include "cuda/rows/scores.cuh"

namespace jsa::cuda::rows {

template <typename Subwarp_>
class Forward {
 public:
  using Params = RowParams;
  using Subwarp = Subwarp_;
  using T = typename Subwarp::T;
  using Real = typename Subwarp::Real;
  using Pair = typename Subwarp::Pair;
  using Scores = RowScores<Subwarp, Axis::kQuery>;
  using Item = typename Scores::Item;
  using Head = typename Subwarp::Head;
  static constexpr int kThreads = 128, kRegisters = Subwarp::kIsPlain     ? 80
                                                    : Subwarp::kRound > 1 ? 128
                                                                          : 255;
  static constexpr bool kHasGroups = false;

  static int saved_width(const Params& p) { return p.value.width + 2; }
  JSA_DEVICE static int offset(const Params& p, int batch) {
    return Subwarp::kIsPlain ? 0 : query_offset(p, batch);
  }
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_query; }

  JSA_DEVICE static bool is_wanted(const Params& p, Owner owner) {
    if (p.renews_above == 0) return true;
    return fabs(*p.row_max.result_row<Real>(owner.batch, owner.token, owner.head)) > p.renews_above;
  }

  static Grid grid(const Params& p) {
    return {p.batch, 1, Divisor(p.query.heads), Divisor(p.query.tokens)};
  }

  JSA_DEVICE Forward(const Params& p, const Tables& tables, Owner owner)
      : p_(p),
        owner_(owner),
        scores_(p, tables, owner.batch, owner.head, owner.token),
        query_(Head(p.query, owner.batch, owner.head)[owner.token]) {}

  JSA_DEVICE void begin_head(int head) {
    keys_ = Head(p_.key, owner_.batch, p_.key_head(head));
    values_ = Head(p_.value, owner_.batch, p_.key_head(head));
  }

  JSA_DEVICE Item look_up(Pair pair) const { return scores_.look_up(p_, pair); }

  JSA_DEVICE void gather(const Item& item) {
    keys_.gather(key_, item.token);
    values_.gather(value_, item.token);
  }

  JSA_DEVICE void absorb(const Item& item) {
    const Real logit = scores_.logit(p_, item, Subwarp::dots(query_, key_));
    const Real score = item.token < 0 ? -INFINITY : logit;
    // Online softmax. Any shift near the maximum will do, so most rounds need no rescaling.
    if (__any_sync(kAllLanes, score - shift_ > kHeadroom)) {
      const Real top = Subwarp::over_pairs(score, [](Real a, Real b) { return fmax(a, b); });
      raise_shift(top - shift_ > kHeadroom ? top : shift_);
    }
    const Real weight = weight_of(score);
    total_ += weight;
    Subwarp::add(out_, scores_.survives(item) ? weight : 0, value_);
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
    Subwarp::store(p_.out.result_row<T>(batch, token, head), p_.out.width, out_, result.factor);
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

  const Params& p_;
  const Owner owner_;
  const Scores scores_;
  const typename Subwarp::Row query_;
  Head keys_, values_;
  typename Subwarp::Round key_ = {}, value_ = {};
  Real shift_ = kLowest<Real>, total_ = 0;  // until finish_sums, of this lane's pairs only
  typename Subwarp::Sums out_ = {};
};

}  // namespace jsa::cuda::rows
