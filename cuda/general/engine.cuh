// The general kernels are written once, for an *engine* that loads and multiplies their operands:
// the one here, which runs anywhere, or hopper/general.cuh. A kernel describes its Operands:
//   Params, kOwn              its parameters, and the axis that a thread block owns
//   kOwned, owned(p, i)       the tensors on that axis
//   kScored, kSummed,         those on the other axis, in the order of their use: first as the b of
//     streamed(p, i)          a @ b.T, and then as the b of a @ b
//   kResults, kFragments      how many results and fragments of scores it holds at once
//
// Beside what WorkItemRows has, an engine offers:
//   begin(pairs, multiply)    starts a step's first products; false if the step can be skipped
//   a_bt<i, j>(fragment)      starts fragment = owned i @ streamed j.T
//   wait(fragments...)        waits for those, which may read two streamed tensors at most
//   add_a_b<j>(sums, a)       sums += a @ streamed j
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/device/work.cuh"
#include "cuda/general/products.cuh"

namespace jsa::cuda::general {

template <Axis kOwn, typename Params>
JSA_INLINE const TileLists& lists_of(const Params& p) {
  if constexpr (kOwn == Axis::kKey) {
    return p.by_key;
  } else {
    return p.by_query;
  }
}

// A thread block's work item: its steps, and the rows of its operands and results.
template <typename T, typename Operands, int kStepRows, int kResultColumns, typename Columns>
class WorkItemRows {
  static constexpr Axis kOwn = Operands::kOwn;
  static constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  using Params = typename Operands::Params;

 public:
  using Real = RealOf<T>;
  using Fragment = Real[kStepRows / 2];
  using Result = Real[kResultColumns / 2];

  // The warp's pairs in one step.
  struct Pairs {
    const Params& p;
    const TileMask mask;
    const Origin at;
    const StepScores<T, kOwn, kStepRows> program;
    KeptEntries<kStepRows> kept = {};

    JSA_DEVICE void load_kept() {
      if (mask.partial()) kept.template load<kOwn>(p.masking, mask, at);
      if (mask.by_pair) program.narrow(kept);
    }
  };

  JSA_DEVICE WorkItemRows(const Params& p, const Schedule& schedule, int column_block)
      : p_(p),
        item_(schedule.item(p, lists_of<kOwn>(p), blockIdx.x)),
        walk_(p, lists_of<kOwn>(p), item_),
        first_column_(column_block * kResultColumns) {}

  JSA_DEVICE bool next_step() { return walk_.next(step_); }

  // With the item's first head.
  JSA_DEVICE Origin origin() const {
    return {item_.batch, item_.first_head, item_.own_start + 16 * warp(), 0};
  }

  JSA_DEVICE Pairs pairs(const Tables& tables) const {
    const Origin at{item_.batch, kOwnsKeys ? step_.head : item_.first_head, origin().own,
                    step_.start};
    const auto head = HeadScores<Real>::of(p_, tables, at.batch, at.head);
    return {p_, step_.mask, at, StepScores<T, kOwn, kStepRows>({p_, tables, head, at})};
  }

  // Blocks that hold other columns of the same rows repeat the work on the scores.
  JSA_DEVICE bool has_first_columns() const { return first_column_ == 0; }
  JSA_DEVICE int column(int entry) const { return first_column_ + Columns::column(entry); }

  JSA_DEVICE void store(const Result& sums, const Real (&scale)[2], const Tensor& target,
                        Real earlier_factor = 1) const {
    const Rows rows{target, item_.batch, origin().own, item_.first_head / item_.num_heads};
    store_rows<T, Columns>(sums, scale, rows, first_column_, earlier_factor);
  }

 protected:
  JSA_DEVICE Rows owned(int i, int first_row) const {
    return {Operands::owned(p_, i), item_.batch, item_.own_start + first_row,
            kOwnsKeys ? p_.key_head(item_.first_head) : item_.first_head};
  }

  // The derivatives get their excluded keys as zeros.
  JSA_DEVICE Rows streamed(int i) const {
    constexpr bool kIsForward = std::is_same_v<Params, AttentionParams>;
    return {Operands::streamed(p_, i), item_.batch, step_.start,
            kOwnsKeys ? step_.head : p_.key_head(item_.first_head),
            kIsForward ? key_mask_bits(p_.masking, item_.batch) : nullptr};
  }

  const Params& p_;
  const WorkItem item_;
  StepWalk<kOwn, kStepRows> walk_;
  Step step_;
  const int first_column_;
};

template <typename T_, bool kTf32, typename Operands, typename P = Products<T_, kTf32>>
class Engine : public WorkItemRows<T_, Operands, P::kChunk, P::kResultColumns, ColumnsInOrder> {
 public:
  using T = T_;
  static constexpr int kThreads = general::kThreads, kOwnRows = general::kOwnRows;
  static constexpr int kStepRows = P::kChunk, kResultColumns = P::kResultColumns, kSharedBytes = 0;

  JSA_DEVICE Engine(const typename Operands::Params& p, const Schedule& schedule, int column_block)
      : Engine::WorkItemRows(p, schedule, column_block) {}

  template <typename Pairs, typename Multiply>
  JSA_DEVICE bool begin(Pairs& pairs, Multiply multiply) {
    pairs.load_kept();
    active_ = pairs.kept.any_in_warp();
    if (!__syncthreads_or(active_)) return false;
    multiply();
    return true;
  }

  template <int kLeft, int kRight, bool kAdds = false>
  JSA_DEVICE void a_bt(typename P::Fragment& result) {
    products().template a_bt<kAdds>(result, this->owned(kLeft, 16 * warp()), this->streamed(kRight),
                                    active_);
  }

  template <typename... Fragments>
  JSA_DEVICE void wait(Fragments&...) {}

  template <int kRight>
  JSA_DEVICE void add_a_b(typename P::Result& sums, const typename P::Fragment& a) {
    products().add_a_b(sums, a, this->streamed(kRight), this->first_column_, active_);
  }

 private:
  JSA_DEVICE static P& products() {
    __shared__ P shared;
    return shared;
  }

  bool active_;
};

}  // namespace jsa::cuda::general
