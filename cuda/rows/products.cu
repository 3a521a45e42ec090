// sddmm and spmm as passes of the row engine.
#include "cuda/rows/launch.cuh"

namespace jsa::cuda::rows {
namespace {

// With kWide, rows may have any width, and are taken Subwarp::kColumns at a time.
template <typename Subwarp_, int kThreads_, bool kWide = false>
class Sddmm {
 public:
  using Params = StepParams;
  using Subwarp = Subwarp_;
  using T = typename Subwarp::T;
  using Real = typename Subwarp::Real;
  using Pair = typename Subwarp::Pair;
  using Head = typename Subwarp::Head;
  static constexpr int kThreads = kThreads_, kRegisters = Subwarp::kIsPlain ? 64 : 128;
  static constexpr bool kHasGroups = false;

  static int saved_width(const Params&) { return 0; }
  JSA_DEVICE static int offset(const Params&, int) { return 0; }
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.lists; }

  static Grid grid(const Params& p) {
    return {p.batch, 1, Divisor(1), Divisor(p.lists.padded_tokens())};
  }

  JSA_DEVICE Sddmm(const Params& p, const Tables&, Owner owner)
      : p_(p),
        owner_(owner),
        own_(own_row(0)),
        others_(p.second, owner.batch, 0),
        values_(p.result.result_row<T>(owner.batch, 0, 0)) {}

  JSA_DEVICE void begin_head(int) {}
  JSA_DEVICE Pair look_up(Pair pair) const { return pair; }
  JSA_DEVICE void gather(Pair pair) { others_.gather(rows_, pair.token); }

  JSA_DEVICE void absorb(Pair pair) {
    Real product = Subwarp::dots(own_, rows_);
    for (int first = Subwarp::kColumns; kWide && first < p_.first.width;
         first += Subwarp::kColumns) {
      typename Subwarp::Round more = {};
      Head(p_.second, owner_.batch, 0, first).gather(more, pair.token);
      product += Subwarp::dots(own_row(first), more);
    }
    if (pair.place >= 0 && Subwarp::leads_pair())
      values_[pair.place] = T(pair.token < 0 ? 0 : product);
  }

  JSA_DEVICE void finish_sums() {}
  JSA_DEVICE void save(Real*) const {}
  JSA_DEVICE void add_saved(const Real*) {}

  JSA_DEVICE void store() const {
    typename Subwarp::Walk(p_.lists, p_.lists.batch(owner_.batch))
        .for_each_uncovered(int64_t{owner_.token} * Subwarp::kLanes + Subwarp::member(),
                            int64_t{p_.lists.padded_tokens()} * Subwarp::kLanes,
                            [&](int64_t place) { values_[place] = T(0); });
  }

 private:
  JSA_DEVICE typename Subwarp::Row own_row(int first_column) const {
    const int token = owner_.token < p_.first.tokens ? owner_.token : -1;
    return Head(p_.first, owner_.batch, 0, first_column)[token];
  }

  const Params& p_;
  const Owner owner_;
  const typename Subwarp::Row own_;
  const Head others_;
  T* const values_;
  typename Subwarp::Round rows_ = {};
};

// For float32, has L2 prefetch 256 bytes, which hold the next few rounds' values.
template <typename T>
JSA_DEVICE T load_streaming(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    float value;
    asm volatile("ld.global.nc.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(source));
    return value;
  } else {
    return __ldg(source);
  }
}

// The grid's heads are slabs of columns. A narrow slab lets more of the gathered rows stay in L1.
template <typename Subwarp_, int kThreads_>
class Spmm {
 public:
  using Params = StepParams;
  using Subwarp = Subwarp_;
  using T = typename Subwarp::T;
  using Real = typename Subwarp::Real;
  using Pair = typename Subwarp::Pair;
  static constexpr int kThreads = kThreads_, kRegisters = Subwarp::kIsPlain ? 64 : 128;
  static constexpr bool kHasGroups = false;

  static int saved_width(const Params&) { return Subwarp::kColumns; }

  struct Item {
    int token;
    T value;
  };

  JSA_DEVICE static int offset(const Params&, int) { return 0; }
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.lists; }

  static Grid grid(const Params& p) {
    const int slabs = ceil_div(p.result.width, Subwarp::kColumns);
    return {p.batch, 1, Divisor(slabs), Divisor(p.lists.own_tokens)};
  }

  JSA_DEVICE Spmm(const Params& p, const Tables&, Owner owner)
      : p_(p),
        owner_(owner),
        others_(p.second, owner.batch, 0, first_column()),
        values_(p.first.row<T>(owner.batch, 0, 0)) {}

  JSA_DEVICE void begin_head(int) {}

  JSA_DEVICE Item look_up(Pair pair) const {
    // This does not test the token, so that it need not wait for the token's load.
    return {pair.token, pair.place < 0 ? T(0) : load_streaming(values_ + pair.place)};
  }

  JSA_DEVICE void gather(Item item) { others_.gather(rows_, item.token); }
  JSA_DEVICE void absorb(Item item) {
    const Real weight = item.token < 0 ? 0 : Real(item.value);
    Subwarp::add(sums_, weight, rows_);
    if (kHeld == Subwarp::kRound ||
        !__any_sync(kAllLanes, item.token >= 0 && Subwarp::own_pair() >= kHeld))
      return;
    others_.gather(rows_, item.token, kHeld);
    Subwarp::add(sums_, weight, rows_, kHeld);
  }
  JSA_DEVICE void finish_sums() {}
  JSA_DEVICE void save(Real* chunk) const { Subwarp::save(chunk, sums_, Subwarp::kColumns); }
  JSA_DEVICE void add_saved(const Real* chunk) {
    Subwarp::add_saved(sums_, 1, chunk, Subwarp::kColumns);
  }

  JSA_DEVICE void store() const {
    Subwarp::store(p_.result.result_row<T>(owner_.batch, owner_.token, 0) + first_column(),
                   p_.result.width - first_column(), sums_, 1);
  }

 private:
  // L1's bandwidth is the bottleneck, and index look-ups use it too. So a subwarp with several
  // vectors a lane looks up a whole round at once, and gathers it in two halves.
  static constexpr int kHeld =
      Subwarp::kSize > Subwarp::kPerVector ? Subwarp::kRound / 2 : Subwarp::kRound;

  JSA_DEVICE int first_column() const { return owner_.head * Subwarp::kColumns; }

  const Params& p_;
  const Owner owner_;
  const typename Subwarp::Head others_;
  const T* const values_;
  typename Subwarp::Row rows_[kHeld] = {};
  typename Subwarp::Sums sums_ = {};
};

// As for attention, blocks and float64 get fewer sizes of subwarp.
template <typename T>
constexpr bool kHasPlainSubwarps = sizeof(T) < 8;

// Large thread blocks pay where their rows meet in L1: from one kept pair in about this many.
constexpr int kSparsestThatMeets = 20;

}  // namespace

cudaError_t sddmm(const StepParams& p, const Launch& launch, const Scratch& scratch) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    const int vectors = p.second.width * sizeof(T) / 16;
    if constexpr (kHasPlainSubwarps<T>) {
      if (p.lists.are_single_pairs()) {
        if (vectors <= 4)
          return run_pass<Sddmm<Subwarp<T, 4, 1, 4, false>, 128>>(p, launch, scratch);
        if (vectors <= 8)
          return run_pass<Sddmm<Subwarp<T, 8, 1, 8, false>, 128>>(p, launch, scratch);
        if (vectors <= 16)
          return run_pass<Sddmm<Subwarp<T, 8, 2, 4, false>, 512>>(p, launch, scratch);
        if (vectors <= 32)
          return run_pass<Sddmm<Subwarp<T, 16, 2, 4, false>, 128>>(p, launch, scratch);
      }
    }
    if (vectors <= 16) return run_pass<Sddmm<Subwarp<T, 8, 2, 4, true>, 256>>(p, launch, scratch);
    return run_pass<Sddmm<Subwarp<T, 16, 2, 4, true>, 256, true>>(p, launch, scratch);
  });
}

// No slab is wider than 256 bytes; step_calls.py sizes the scratch by that.
cudaError_t spmm(const StepParams& p, const Launch& launch, const Scratch& scratch) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    const int vectors = p.second.width * sizeof(T) / 16;
    if constexpr (kHasPlainSubwarps<T>) {
      if (p.lists.are_single_pairs()) {
        if (vectors <= 4)
          return run_pass<Spmm<Subwarp<T, 4, 1, 4, false>, 256>>(p, launch, scratch);
        if (vectors <= 8)
          return run_pass<Spmm<Subwarp<T, 8, 1, 8, false>, 256>>(p, launch, scratch);
        using Wide = Subwarp<T, 8, 2, 8, false>;
        const int64_t pairs = int64_t{p.lists.own_tokens} * p.lists.other_tokens;
        return p.lists.num_entries < pairs / kSparsestThatMeets
                   ? run_pass<Spmm<Wide, 256>>(p, launch, scratch)
                   : run_pass<Spmm<Wide, 1024>>(p, launch, scratch);
      }
    }
    return run_pass<Spmm<Subwarp<T, 8, 2, 8, true>, 256>>(p, launch, scratch);
  });
}

}  // namespace jsa::cuda::rows
