// The scales of pages. A key's scale multiplies its products, and a value's its weights, so that
// the tensor cores read the pages' own numbers, which 16 bits hold exactly.
#pragma once

#include "cuda/gathered/paged_walk.cuh"

namespace jsa::cuda::gathered {

// One head's scales of the key or of the value pages, for the keys of a step.
template <typename Real, int kRows>
class StepScales {
 public:
  JSA_DEVICE StepScales(const PagedParams::Pages& pages, int batch, int key_head)
      : pages_(pages), batch_(batch), key_head_(key_head) {
    own_[0] = pages.scales.tokens == 1 ? of(0) : 1;
  }

  JSA_DEVICE bool vary() const { return __builtin_expect(pages_.scales.tokens > 1, false); }
  JSA_DEVICE Real of_all() const { return own_[0]; }  // unless they vary

  // A key that is not loaded gets 0.
  JSA_DEVICE void load(const PagedStep<kRows>& step) {
    JSA_UNROLL
    for (int i = 0; vary() && i < kRows / 32; ++i)
      own_[i] = step.addresses[i] < 0 ? 0 : of(step.addresses[i]);
  }

  JSA_DEVICE float largest_size() const {
    const float own = fmaxf(fabsf(own_[0]), fabsf(own_[kRows / 32 - 1]));
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(own, 0))));
  }

  // Multiplies each column by its key's scale, times `factor`.
  JSA_DEVICE void multiply(Real (&fragment)[kRows / 2], Real factor = 1) const {
    if (!vary()) {
      if (of_all() * factor != 1) scale_rows(fragment, {of_all() * factor, of_all() * factor});
      return;
    }
    JSA_UNROLL
    for (int n = 0; n < kRows / 4; ++n) {
      const int entry = n / 2 * 4 + n % 2;
      const Real scale = __shfl_sync(kAllLanes, own_[n / 8] * factor, fragment_column(entry));
      fragment[entry] *= scale, fragment[entry + 2] *= scale;
    }
  }

 private:
  JSA_DEVICE Real of(int slot) const {
    return __ldg(pages_.scales.row<Real>(not_hoisted(batch_), slot / pages_.slots_per_scale,
                                         key_head_ / pages_.heads_per_scale));
  }

  const PagedParams::Pages& pages_;
  const int batch_, key_head_;
  Real own_[kRows / 32] = {};
};

// The counterpart of NoScales, in forward.cuh. Weights times small scales would underflow in
// float16. So the output is summed in a *unit*: the largest of the values' scales so far.
template <typename T, int kRows>
class PageScales {
 public:
  JSA_DEVICE PageScales(const PagedParams& p, int batch, int key_head)
      : keys_(p.key_pages, batch, key_head), values_(p.value_pages, batch, key_head) {}

  JSA_DEVICE void load(const PagedStep<kRows>& step) { keys_.load(step), values_.load(step); }

  JSA_DEVICE float unit() const { return values_.vary() ? unit_ : values_.of_all(); }

  JSA_DEVICE float raise_unit() {
    if (!values_.vary()) return 1;
    const float before = unit_;
    unit_ = fmaxf(unit_, values_.largest_size());
    return unit_ == before ? 1 : before * reciprocal();
  }

  JSA_DEVICE void multiply_products(float (&products)[kRows / 2]) const {
    keys_.multiply(products);
  }

  JSA_DEVICE void multiply_weights(uint32_t (&packed)[kRows / 4]) const {
    if (!values_.vary()) return;
    float weights[kRows / 2];
    JSA_UNROLL
    for (int i = 0; i < kRows / 2; ++i)
      weights[i] = float(bit_cast<Vector<T, 2>>(packed[i / 2]).value[i % 2]);
    values_.multiply(weights, reciprocal());
    pack<T>(packed, weights);
  }

 private:
  JSA_DEVICE float reciprocal() const { return __fdividef(1, unit_); }

  StepScales<float, kRows> keys_, values_;
  float unit_ = 0x1p-120f;
};

}  // namespace jsa::cuda::gathered
