// Split keys and pages, for float32, float64 and heads that the gathering kernels cannot hold.
#pragma once

#include "cuda/gathered/pages.cuh"
#include "cuda/gathered/pairs.cuh"
#include "cuda/general/forward.cuh"

namespace jsa::cuda::general {

// The counterpart of Rows for a warp's queries, or their results. Each may be of another head.
struct QueryRows {
  const Tensor& tensor;
  const gathered::OwnedQueries& owned;
  int first_row;

  JSA_DEVICE int width() const { return tensor.width; }

  template <typename T, int kApart, int kCount>
  JSA_DEVICE void read(Vector<RealOf<T>, 4> (&wide)[kCount], int own_row, int column) const {
    const T* const start = tensor.row<T>(owned.batch, 0, 0) + column;
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = first_row + own_row + kApart * i, token = owned.address(row);
      if (token >= 0 && column < width())
        wide[i] = load_four(start + tensor.row_index(0, token, owned.head(row)));
    }
  }

  JSA_DEVICE int64_t result_index(int row) const {
    const auto results = owned.results();
    const int token = results.token(first_row + row);
    return token < 0 ? -1 : tensor.row_index(results.batch, token, results.head(first_row + row));
  }
};

// The same for a step's keys or values.
template <int kRows>
struct SlotRows {
  const Tensor& tensor;
  PageType type;
  int batch, head;
  const gathered::PagedStep<kRows>& step;

  JSA_DEVICE int width() const { return tensor.width; }

  template <typename T, int kApart, int kCount>
  JSA_DEVICE void read(Vector<RealOf<T>, 4> (&wide)[kCount], int own_row, int column) const {
    const int64_t first = tensor.row_index(tensor.batch(batch), 0, head) + column;
    const auto each = [&](auto load) {
      JSA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int slot =
            __shfl_sync(kAllLanes, step.addresses[kApart * i / 32], kApart * i + own_row);
        if (slot >= 0 && column < width()) load(i, first + slot * tensor.token_stride());
      }
    };
    if (type == PageType::kAsQuery) {
      return each(
          [&](int i, int64_t at) { wide[i] = load_four(static_cast<T*>(tensor.data) + at); });
    }
    uint32_t words[kCount] = {};
    each([&](int i, int64_t at) { words[i] = static_cast<uint32_t*>(tensor.data)[at / 4]; });
    JSA_UNROLL
    for (int n = 0; n < 2 * kCount; ++n) {
      const auto [low, high] = type == PageType::kFloat8
                                   ? gathered::widen_pair<PageType::kFloat8>(words, n)
                                   : gathered::widen_pair<PageType::kInt8>(words, n);
      wide[n / 2].value[n % 2 * 2] = low, wide[n / 2].value[n % 2 * 2 + 1] = high;
    }
  }
};

template <typename P>
__global__ void __launch_bounds__(kThreads)
    paged_kernel(const __grid_constant__ PagedParams p,
                 const __grid_constant__ gathered::SplitSchedule schedule,
                 const __grid_constant__ Tables tables) {
  using T = typename P::T;
  using Real = typename P::Real;
  constexpr int kStep = P::kChunk;
  __shared__ P products;
  const auto owned = schedule.own<kOwnRows>(p);
  const int first_row = 16 * warp(), first_column = blockIdx.y * P::kResultColumns;
  const int batch = owned.batch, key_head = p.key_head(owned.first_head);
  const bool active = owned.token(first_row) >= 0;
  const gathered::OwnRows<Real> rows(p, tables, owned, first_row);
  gathered::StepScales<Real, kStep> key_scales(p.key_pages, batch, key_head),
      value_scales(p.value_pages, batch, key_head);

  auto softmax = gathered::softmax_of<T>(p, owned, first_row);
  typename P::Result out = {};
  gathered::PagedWalk<kStep> walk(p, owned);
  for (gathered::PagedStep<kStep> step{}; walk.next(step);) {
    key_scales.load(step), value_scales.load(step);
    auto kept = walk.kept(step, first_row);
    typename P::Fragment scores, weights;
    products.a_bt(scores, QueryRows{p.query, owned, first_row},
                  SlotRows<kStep>{p.key, p.key_pages.type, batch, key_head, step}, active);
    key_scales.multiply(scores);
    const gathered::GatheredScores<T, gathered::Pass::kForward, kStep> program(
        {tables, rows, step});
    if (step.is_partial) program.narrow(kept);
    weigh(softmax, program, kept, step.is_partial, scores, weights, out);
    value_scales.multiply(weights);
    products.add_a_b(out, weights,
                     SlotRows<kStep>{p.value, p.value_pages.type, batch, key_head, step},
                     first_column, active);
  }

  const auto totals = softmax.totals(boost_of<Real>(p));
  store_rows<T, ColumnsInOrder>(out, totals.inverse,
                                QueryRows{owned.state(p).out, owned, first_row}, first_column);
  if (first_column == 0) gathered::store_statistics(p, totals, owned, first_row);
}

}  // namespace jsa::cuda::general
