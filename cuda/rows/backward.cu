// The backward pass of the row engine: by query, then by key, with no atomics.
#include "cuda/rows/gather.cuh"

namespace jsa::cuda::rows {
namespace {

template <typename Team_, Axis kOwn_>
class Backward {
  static constexpr bool kOwnsKey = kOwn_ == Axis::kKey;
  using Head = typename Team_::Head;

 public:
  using Team = Team_;
  using Real = typename Team::Real;
  static constexpr Axis kOwn = kOwn_;

  JSA_DEVICE static const RowLists& lists(const RowBackwardParams& p) {
    return kOwnsKey ? p.by_key : p.by_query;
  }

  JSA_DEVICE Backward(const RowBackwardParams& p, Line line) : p_(p), line_(line) {
    const auto [batch, token, head] = line;
    of_scores_ = Head(kOwnsKey ? p.key : p.query, batch, head)[token];
    of_d_weights_ = Head(kOwnsKey ? p.value : p.d_out, batch, head)[token];
    if (!kOwnsKey) {
      lse_ = *p.lse.row<Real>(batch, token, head);
      delta_ = Team::dot(of_d_weights_, Head(p.out, batch, head)[token]) -
               *p.d_lse.row<Real>(batch, token, head);
    }
  }

  template <typename Batches>
  JSA_DEVICE void absorb(int query_head, Batches for_each_batch) {
    const int head = kOwnsKey ? query_head : p_.key_head(query_head);
    const Head first(kOwnsKey ? p_.query : p_.key, line_.batch, head);
    const Head second(kOwnsKey ? p_.d_out : p_.value, line_.batch, head);
    const Real* const all_lse = p_.lse.row<Real>(line_.batch, 0, query_head);
    const Real* const all_delta = p_.delta.result_row<Real>(line_.batch, 0, query_head);
    const Real scale = p_.scale;
    for_each_batch([&](const int (&tokens)[Team::kBatch]) {
      typename Team::Row a[Team::kBatch], b[Team::kBatch];
      Real lse[Team::kBatch], delta[Team::kBatch];
      JSA_UNROLL
      for (int e = 0; e < Team::kBatch; ++e) {
        a[e] = first[tokens[e]], b[e] = second[tokens[e]];
        const int64_t place = greater(tokens[e], 0) * p_.lse.token_stride();
        lse[e] = kOwnsKey ? all_lse[place] : lse_;
        delta[e] = kOwnsKey ? all_delta[place] : delta_;
      }
      JSA_UNROLL
      for (int e = 0; e < Team::kBatch; ++e) {
        const Real score = Team::dot(of_scores_, a[e]), d_weight = Team::dot(of_d_weights_, b[e]);
        if (tokens[e] < 0) continue;
        const Real weight = power_of_two(fma(score, scale, -lse[e]) * Real(kLog2E));
        Team::add(gradient_, weight * (d_weight - delta[e]), a[e]);
        if (kOwnsKey) Team::add(d_value_, weight, b[e]);
      }
    });
  }

  JSA_DEVICE void save(Real* piece) const {
    Team::save(piece, gradient_, p_.key.width);
    if (kOwnsKey) Team::save(piece + p_.key.width, d_value_, p_.value.width);
  }

  JSA_DEVICE void add_saved(const Real* piece) {
    Team::add_saved(gradient_, 1, piece, p_.key.width);
    if (kOwnsKey) Team::add_saved(d_value_, 1, piece + p_.key.width, p_.value.width);
  }

  JSA_DEVICE void store() const {
    const auto [batch, token, head] = line_;
    Team::store(kOwnsKey ? p_.d_key : p_.d_query, batch, token, head, gradient_, p_.scale);
    if (kOwnsKey) {
      Team::store(p_.d_value, batch, token, head, d_value_, 1);
    } else if (Team::member() == 0) {
      *p_.delta.result_row<Real>(batch, token, head) = delta_;
    }
  }

 private:
  const RowBackwardParams& p_;
  const Line line_;
  typename Team::Row of_scores_, of_d_weights_;
  Real lse_ = 0, delta_ = 0;
  typename Team::Sums gradient_ = {}, d_value_ = {};
};

}  // namespace

cudaError_t backward(const RowBackwardParams& p, const Launch& launch, void* pieces) {
  return with_team(p, [&](auto team) {
    using Team = decltype(team);
    JSA_RETURN_IF_ERROR((run_pass<Backward<Team, Axis::kQuery>>(p, launch, pieces)));
    return run_pass<Backward<Team, Axis::kKey>>(p, launch, pieces);
  });
}

}  // namespace jsa::cuda::rows
