// The softmax of stored values, and its tangent. A subwarp reads a row twice: to reduce it, and to
// write the results. Rows far longer than the average are left to the whole thread block.
#include "common/row_walk.h"
#include "cuda/device/softmax.cuh"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::rows {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kMostStepsForALane = 256;

// Softmax and Tangent each reduce a row by `add` and `merge`, and then map each entry by `result`.
template <typename Real>
struct Softmax {
  Real top = kLowest<Real>, sum = 0;  // `top` is the largest of value * sign(scale)

  JSA_DEVICE void add(Real value, Real, Real scale) {
    if (value == -INFINITY) return;
    Softmax one;
    one.top = scale < 0 ? -value : value, one.sum = 1;
    merge(one, scale);
  }

  JSA_DEVICE void merge(Softmax other, Real scale) {
    const bool rises = other.top > top;
    // A zero scale would turn the gap below kLowest, which may be infinite, into NaN.
    const Real factor = scale == 0 ? 1 : weight(rises ? top - other.top : other.top - top, scale);
    sum = rises ? sum * factor + other.sum : sum + other.sum * factor;
    top = rises ? other.top : top;
  }

  JSA_DEVICE Real result(Real value, Real, Real scale) const {
    return value == -INFINITY ? 0 : weight((scale < 0 ? -value : value) - top, scale) * (1 / sum);
  }

  JSA_DEVICE static Real weight(Real gap, Real scale) {
    return power_of_two(gap * (fabs(scale) * Real(kLog2E)));
  }
};

template <typename Real>
struct Tangent {
  Real sum = 0;

  JSA_DEVICE void add(Real weight, Real direction, Real) {
    if (weight != 0) sum += weight * direction;
  }
  JSA_DEVICE void merge(Tangent other, Real) { sum += other.sum; }
  JSA_DEVICE Real result(Real weight, Real direction, Real scale) const {
    return weight == 0 ? 0 : scale * weight * (direction - sum);
  }
};

template <typename Total, typename Real>
JSA_DEVICE void merge_lanes(Total& total, int lanes, Real scale) {
  for (int step = 1; step < lanes; step *= 2) {
    int words[sizeof(Total) / 4];
    memcpy(words, &total, sizeof(Total));
    for (int& word : words) word = __shfl_xor_sync(kAllLanes, word, step);
    Total other;
    memcpy(&other, words, sizeof(Total));
    total.merge(other, scale);
  }
}

// A lane takes kRun adjacent values at a time: 8 of a block, or one pair.
template <typename T, int kRun, bool kBlocks, bool kHasDirection>
class Row {
  using Real = RealOf<T>;
  using Run = Vector<T, kRun>;

 public:
  JSA_DEVICE Row(const StepParams& p, int batch, int token)
      : p_(p),
        walk_(p.lists, p.lists.batch(batch)),
        token_(token),
        pairs_(walk_.pairs(token)),
        first_(p.first.row<T>(batch, 0, 0)),
        second_(p.second.row<T>(batch, 0, 0)),
        result_(p.result.result_row<T>(batch, 0, 0)) {}

  JSA_DEVICE int runs() const { return (pairs_.end - pairs_.begin) / kRun; }

  template <typename Total>
  JSA_DEVICE void add_up(Total& total, int member, int members) const {
    for_each_run(member, members, [&](int64_t, uint32_t kept, const Run& a, const Run& b) {
      JSA_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (kept >> i & 1) total.add(Real(a.value[i]), Real(b.value[i]), Real(p_.scale));
      }
    });
  }

  template <typename Total>
  JSA_DEVICE void write(const Total& total, int member, int members) const {
    for_each_run(member, members, [&](int64_t place, uint32_t kept, const Run& a, const Run& b) {
      Run run;
      JSA_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const Real value = total.result(Real(a.value[i]), Real(b.value[i]), Real(p_.scale));
        run.value[i] = T(kept >> i & 1 ? value : 0);
      }
      *reinterpret_cast<Run*>(result_ + place) = run;
    });
  }

  JSA_DEVICE void clear_uncovered(int member, int members) const {
    walk_.for_each_uncovered(int64_t{token_} * members + member,
                             int64_t{p_.lists.padded_tokens()} * members,
                             [&](int64_t place) { result_[place] = T(0); });
  }

 private:
  template <typename Visit>
  JSA_DEVICE void for_each_run(int member, int members, Visit visit) const {
    _Pragma("unroll 2")
    for (int run = member; run < runs(); run += members) {
      const int number = pairs_.begin + run * kRun;
      const auto pair = kRun == 1 ? walk_.pair(token_, number) : walk_.in_block(token_, number);
      const Run a = *reinterpret_cast<const Run*>(first_ + pair.place);
      const Run b = kHasDirection ? *reinterpret_cast<const Run*>(second_ + pair.place) : a;
      visit(pair.place, kRun == 1 ? pair.token >= 0 : walk_.kept_run(token_, pair), a, b);
    }
  }

  const StepParams& p_;
  const RowWalk<kBlocks> walk_;
  const int token_;
  const PairRange pairs_;
  const T *const first_, *const second_;
  T* const result_;
};

template <typename T, int kRun, bool kBlocks, template <typename> class Step>
__global__ void __launch_bounds__(kThreads)
    softmax_kernel(const __grid_constant__ StepParams p, Divisor tokens, int lanes,
                   unsigned num_rows) {
  using Real = RealOf<T>;
  using Total = Step<Real>;
  using Row = Row<T, kRun, kBlocks, std::is_same_v<Total, Tangent<Real>>>;
  __shared__ bool is_long[kThreads];
  __shared__ Vector<char, sizeof(Total)> warp_totals[kWarps];
  const Real scale = p.scale;
  const int subwarps = kThreads / lanes, subwarp = threadIdx.x / lanes,
            member = threadIdx.x % lanes;
  const auto row_of = [&](int which) {
    const int index = lesser(blockIdx.x * subwarps + which, num_rows - 1);
    return Row(p, index / tokens, index % tokens);
  };

  const Row own = row_of(subwarp);
  const bool exists = blockIdx.x * subwarps + subwarp < num_rows;
  const bool is_short = own.runs() <= kMostStepsForALane * lanes;
  Total total;
  if (exists && is_short) own.add_up(total, member, lanes);
  merge_lanes(total, lanes, scale);
  if (exists && is_short) own.write(total, member, lanes);
  if (exists) own.clear_uncovered(member, lanes);

  if (member == 0) is_long[subwarp] = exists && !is_short;
  if (!__syncthreads_or(exists && !is_short)) return;
  for (int which = 0; which < subwarps; ++which) {
    if (!is_long[which]) continue;
    const Row row = row_of(which);
    total = {};
    row.add_up(total, threadIdx.x, kThreads);
    merge_lanes(total, 32, scale);
    if (lane() == 0) memcpy(&warp_totals[threadIdx.x / 32], &total, sizeof(Total));
    __syncthreads();
    memcpy(&total, &warp_totals[threadIdx.x % kWarps], sizeof(Total));
    merge_lanes(total, kWarps, scale);
    row.write(total, threadIdx.x, kThreads);
    __syncthreads();
  }
}

template <template <typename> class Step>
cudaError_t launch_step(const StepParams& p, const Launch& launch) {
  const RowLists& lists = p.lists;
  const bool in_runs = lists.have_runs();
  const int64_t rows = int64_t{p.batch} * lists.padded_tokens();
  if (rows > INT32_MAX) return cudaErrorInvalidConfiguration;
  const int average =
      (lists.num_entries << lists.other_shift) / lists.num_block_rows / (in_runs ? 8 : 1);
  int lanes = 4;
  while (lanes < 32 && 4 * lanes < average) lanes *= 2;
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return start_kernel(in_runs                    ? kListed<softmax_kernel<T, 8, true, Step>>
                        : lists.are_single_pairs() ? kListed<softmax_kernel<T, 1, false, Step>>
                                                   : kListed<softmax_kernel<T, 1, true, Step>>,
                        ceil_div<int64_t>(rows, kThreads / lanes), kThreads, 0, launch, p,
                        Divisor(lists.padded_tokens()), lanes, rows);
  });
}

}  // namespace

cudaError_t softmax(const StepParams& p, const Launch& launch) {
  return launch_step<Softmax>(p, launch);
}

cudaError_t softmax_tangent(const StepParams& p, const Launch& launch) {
  return launch_step<Tangent>(p, launch);
}

}  // namespace jsa::cuda::rows
