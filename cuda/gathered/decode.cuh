// Decoding from 8-bit pages, where a task's rows fit one fragment. Each key is then used once, so
// it goes from the cache straight to a warp's registers, as an operand of mma.sync: widening it in
// shared memory would take longer than loading it. A product may take its channels in any order, so
// each lane loads whole vectors. Products are in float16, to which the pages convert fastest.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/gathered/pages.cuh"
#include "cuda/gathered/pairs.cuh"

namespace jsa::cuda::gathered::decoding {

constexpr int kRows = 16, kStep = 32;

template <typename T_, PageType kType_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr PageType kType = kType_;
  static constexpr int kHeadSize = kHeadSize_;
  // For each multiprocessor: as many as its registers hold.
  static constexpr int kBlocks = kHeadSize == 64 ? 12 : 8;
};

// One head's keys or values. kLanes lanes share a row, and take its vectors in turns.
template <typename C, int kLanes>
class Slots {
 public:
  static constexpr int kWords = C::kHeadSize / 4 / kLanes, kInVector = lesser(kWords, 4);
  using Row = uint32_t[kWords];

  JSA_DEVICE Slots(const Tensor& tensor, int batch, int head)
      : tensor_(tensor),
        start_(static_cast<const char*>(tensor.data) +
               tensor.row_index(tensor.batch(batch), 0, head)) {}

  // The column of a lane's i-th entry.
  JSA_DEVICE static int column(int member, int i) {
    constexpr int kEntries = 4 * kInVector;
    return (i / kEntries * kLanes + member) * kEntries + i % kEntries;
  }

  // Zeros for a negative slot, and past the tensor's width.
  JSA_DEVICE void load(Row& words, int slot, int member) const {
    using Piece = std::conditional_t<kInVector == 4, uint4, uint2>;
    JSA_UNROLL
    for (int i = 0; i < kWords; i += kInVector) {
      const int first = column(member, 4 * i);
      Piece piece{};
      if (slot >= 0 && first < tensor_.width)
        piece = __ldg(reinterpret_cast<const Piece*>(row(slot) + first));
      memcpy(words + i, &piece, sizeof(piece));
    }
  }

  JSA_DEVICE void prefetch(int slot) const {
    if (slot >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(row(slot)));
  }

 private:
  JSA_DEVICE const char* row(int slot) const {
    return start_ + uint64_t{unsigned(tensor_.heads * tensor_.pitch)} * unsigned(slot);
  }

  const Tensor& tensor_;
  const char* const start_;
};

// The warp's queries, with their channels in the order that a lane has of the keys'.
template <typename C>
class Queries {
  using T = typename C::T;
  using Keys = Slots<C, 4>;

 public:
  JSA_DEVICE Queries(const PagedParams& p, const OwnedQueries& owned) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = fragment_row(half), token = owned.address(row);
      const T* const start = p.query.row<T>(owned.batch, greater(token, 0), owned.head(row));
      Vector<T, 8> own[C::kHeadSize / 32] = {};
      JSA_UNROLL
      for (int i = 0; i < C::kHeadSize / 32; ++i) {
        const int column = Keys::column(lane() % 4, 8 * i);
        if (token >= 0 && column < p.query.width)
          own[i] = *reinterpret_cast<const Vector<T, 8>*>(start + column);
      }
      take(half, [&](int i) { return float(own[i / 8].value[i % 8]); });
    }
  }

  // `keys[n]` is the row of this lane's key among the n-th eight.
  JSA_DEVICE void multiply(float (&products)[kStep / 2],
                           const typename Keys::Row (&keys)[4]) const {
    clear(products);
    JSA_UNROLL
    for (int k = 0; k < C::kHeadSize / 16; ++k) {
      JSA_UNROLL
      for (int n = 0; n < 4; ++n) {
        multiply_add<__half>(products + 4 * n, left_[k], to_float16<C::kType>(keys[n][k], false),
                             to_float16<C::kType>(keys[n][k], true));
      }
    }
    if (kIsScaled) scale_rows(products, unit_);
  }

 private:
  static constexpr bool kIsScaled = !std::is_same_v<T, __half>;

  // A bfloat16 row fits float16 once a power of two has brought its largest entry near 2^15.
  template <typename Entry>
  JSA_DEVICE void take(int half, Entry entry) {
    float largest = 0;
    JSA_UNROLL
    for (int i = 0; i < C::kHeadSize / 4; ++i) largest = fmaxf(largest, fabsf(entry(i)));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    const int exponent = greater(__float_as_int(largest) >> 23, 15);
    const float factor = kIsScaled ? __int_as_float((268 - exponent) << 23) : 1;
    unit_[half] = __int_as_float((exponent - 14) << 23);
    JSA_UNROLL
    for (int i = 0; i < C::kHeadSize / 8; ++i) {
      left_[i / 2][i % 2 * 2 + half] =
          pack_pair<__half>(entry(2 * i) * factor, entry(2 * i + 1) * factor);
    }
  }

  uint32_t left_[C::kHeadSize / 16][4];
  float unit_[2];
};

// The keys whose values a lane multiplies: those whose weights it has.
JSA_DEVICE int key_of_value(int n) { return fragment_column(n / 2 * 4 + n % 2); }

// Column c of the j-th eight in `out` is the j-th entry of lane c's rows.
template <typename C, typename Row>
JSA_DEVICE void add_values(float (&out)[C::kHeadSize / 2], const uint32_t (&weights)[kStep / 4],
                           const Row (&values)[kStep / 4]) {
  JSA_UNROLL
  for (int k = 0; k < kStep / 4; k += 4) {
    JSA_UNROLL
    for (int j = 0; j < C::kHeadSize / 8; ++j) {
      const auto pair = [&](int n) {
        const uint32_t a = values[n][j / 4], b = values[n + 1][j / 4];
        return to_float16<C::kType>(__byte_perm(a, b, j / 2 % 2 ? 0x7362 : 0x5140), j % 2);
      };
      multiply_add<__half>(out + 4 * j,
                           {weights[k], weights[k + 1], weights[k + 2], weights[k + 3]}, pair(k),
                           pair(k + 2));
    }
  }
}

template <typename C>
JSA_DEVICE void store(const float (&out)[C::kHeadSize / 2], const float (&factor)[2],
                      const Tensor& target, const OwnedQueries::Results& results) {
  using T = typename C::T;
  JSA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = fragment_row(half), token = results.token(row);
    T* const start = target.result_row<T>(results.batch, greater(token, 0), results.head(row));
    JSA_UNROLL
    for (int n = 0; n < C::kHeadSize / 32; ++n) {
      const int first = n / 2 * 8, column = Slots<C, 8>::column(fragment_column(n % 2), first);
      Vector<T, 8> eight;
      JSA_UNROLL
      for (int j = 0; j < 8; ++j)
        eight.value[j] = T(out[4 * (first + j) + 2 * half + n % 2] * factor[half]);
      if (token >= 0 && column < target.width)
        *reinterpret_cast<Vector<T, 8>*>(start + column) = eight;
    }
  }
}

template <typename C>
__global__ void __launch_bounds__(32, C::kBlocks)
    decode_kernel(const __grid_constant__ PagedParams p,
                  const __grid_constant__ SplitSchedule schedule,
                  const __grid_constant__ Tables tables) {
  const OwnedQueries owned = schedule.own<kRows>(p);
  const int key_head = p.key_head(owned.first_head);
  const Slots<C, 4> keys(p.key, owned.batch, key_head);
  const Slots<C, 8> values(p.value, owned.batch, key_head);
  PagedWalk<kStep> walk(p, owned);
  PagedStep<kStep> ahead{};
  // The next step's rows go to L2, since the registers have no room for them.
  const auto look_ahead = [&] {
    if (!walk.next(ahead)) return false;
    keys.prefetch(ahead.addresses[0]), values.prefetch(ahead.addresses[0]);
    return true;
  };
  bool more = look_ahead();
  const Queries<C> queries(p, owned);
  const OwnRows<> rows(p, tables, owned, 0);
  PageScales<__half, kStep> scales(p, owned.batch, key_head);
  OnlineSoftmax<__half> softmax = softmax_of<__half>(p, owned, 0);
  float out[C::kHeadSize / 2] = {};
  JSA_LOOP
  for (bool is_first = true; more; is_first = false) {
    const PagedStep<kStep> step = ahead;
    const auto slot = [&](int key) { return __shfl_sync(kAllLanes, step.addresses[0], key); };
    scales.load(step);
    KeptEntries<kStep> kept = walk.kept(step, 0);
    typename Slots<C, 4>::Row of_keys[4];
    JSA_UNROLL
    for (int n = 0; n < 4; ++n) keys.load(of_keys[n], slot(8 * n + lane() / 4), lane() % 4);
    typename Slots<C, 8>::Row of_values[kStep / 4];
    JSA_UNROLL
    for (int n = 0; n < kStep / 4; ++n)
      values.load(of_values[n], slot(key_of_value(n)), lane() / 4);
    more = look_ahead();

    float scores[kStep / 2], correction[2];
    queries.multiply(scores, of_keys);
    scales.multiply_products(scores);
    const GatheredScores<__half, Pass::kForward, kStep> program({tables, rows, step});
    uint32_t weights[kStep / 4];
    if (weigh(program, softmax, scores, kept, step.is_partial, is_first, weights, correction))
      scale_rows(out, correction);
    if (const float change = scales.raise_unit(); change != 1) scale_rows(out, {change, change});
    scales.multiply_weights(weights);
    add_values<C>(out, weights, of_values);
  }

  const auto totals = softmax.totals(boost_of<float>(p) * scales.unit());
  store<C>(out, totals.inverse, owned.state(p).out, owned.results());
  store_statistics(p, totals, owned, 0);
}

}  // namespace jsa::cuda::gathered::decoding
