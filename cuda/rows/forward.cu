// The forward pass of the row engine.
#include "cuda/rows/gather.cuh"

namespace jsa::cuda::rows {
namespace {

template <typename Team_>
class Forward {
 public:
  using Team = Team_;
  using Real = typename Team::Real;
  static constexpr Axis kOwn = Axis::kQuery;

  JSA_DEVICE static const RowLists& lists(const RowParams& p) { return p.by_query; }

  JSA_DEVICE Forward(const RowParams& p, Line line)
      : p_(p),
        line_(line),
        scale_log2_(p.scale * kLog2E),
        query_(typename Team::Head(p.query, line.batch, line.head)[line.token]) {}

  template <typename Batches>
  JSA_DEVICE void absorb(int head, Batches for_each_batch) {
    const typename Team::Head keys(p_.key, line_.batch, p_.key_head(head));
    const typename Team::Head values(p_.value, line_.batch, p_.key_head(head));
    for_each_batch([&](const int (&tokens)[Team::kBatch]) {
      typename Team::Row key[Team::kBatch], value[Team::kBatch];
      JSA_UNROLL
      for (int e = 0; e < Team::kBatch; ++e) key[e] = keys[tokens[e]], value[e] = values[tokens[e]];
      Real scores[Team::kBatch], top = maximum_;
      JSA_UNROLL
      for (int e = 0; e < Team::kBatch; ++e) {
        const Real score = Team::dot(query_, key[e]);
        scores[e] = tokens[e] < 0 ? -INFINITY : score;
        top = fmax(top, scores[e]);
      }
      raise_maximum(top);
      JSA_UNROLL
      for (int e = 0; e < Team::kBatch; ++e) {
        const Real weight = weight_of(scores[e]);
        total_ += weight;
        Team::add(out_, weight, value[e]);
      }
    });
  }

  JSA_DEVICE void save(Real* piece) const {
    Team::save(piece, out_, p_.value.width);
    if (Team::member() == 0) piece[p_.value.width] = maximum_, piece[p_.value.width + 1] = total_;
  }

  JSA_DEVICE void add_saved(const Real* piece) {
    raise_maximum(fmax(maximum_, piece[p_.value.width]));
    const Real weight = weight_of(piece[p_.value.width]);
    total_ += weight * piece[p_.value.width + 1];
    Team::add_saved(out_, weight, piece, p_.value.width);
  }

  JSA_DEVICE void store() const {
    const auto [batch, token, head] = line_;
    Team::store(p_.out, batch, token, head, out_, total_ == 0 ? 0 : 1 / total_);
    if (Team::member() == 0) {
      *p_.lse.result_row<Real>(batch, token, head) =
          total_ == 0 ? -INFINITY : maximum_ * Real(p_.scale) + log(total_);
    }
  }

 private:
  JSA_DEVICE Real weight_of(Real score) const {
    return power_of_two((score - maximum_) * scale_log2_);
  }

  JSA_DEVICE void raise_maximum(Real top) {
    const Real correction = power_of_two((maximum_ - top) * scale_log2_);
    maximum_ = top;
    total_ *= correction;
    JSA_UNROLL
    for (int i = 0; i < Team::kSize; ++i) out_[i] *= correction;
  }

  const RowParams& p_;
  const Line line_;
  const Real scale_log2_;
  const typename Team::Row query_;
  Real maximum_ = kLowest<Real>, total_ = 0;
  typename Team::Sums out_ = {};
};

}  // namespace

cudaError_t forward(const RowParams& p, const Launch& launch, void* pieces) {
  return with_team(p,
                   [&](auto team) { return run_pass<Forward<decltype(team)>>(p, launch, pieces); });
}

}  // namespace jsa::cuda::rows
