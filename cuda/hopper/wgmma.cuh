// wgmma: matrix products by a warpgroup, whose four warps each hold a fragment of a 64-row result.
// They are asynchronous: call `wait_for_products` and then `fence_registers` before using a result.
#pragma once

#include "cuda/hopper/shared_tile.cuh"

namespace jsa::cuda::hopper {
namespace detail {

// clang-format off
#define JSA_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define JSA_NAMES_48 JSA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define JSA_NAMES_64 JSA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define JSA_NAMES_96 JSA_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define JSA_NAMES_128 JSA_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JSA_SUMS_8(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define JSA_SUMS_32(d) JSA_SUMS_8(d), JSA_SUMS_8(d + 4), JSA_SUMS_8(d + 8), JSA_SUMS_8(d + 12)
#define JSA_SUMS_48(d) JSA_SUMS_32(d), JSA_SUMS_8(d + 16), JSA_SUMS_8(d + 20)
#define JSA_SUMS_64(d) JSA_SUMS_32(d), JSA_SUMS_32(d + 16)
#define JSA_SUMS_96(d) JSA_SUMS_64(d), JSA_SUMS_32(d + 32)
#define JSA_SUMS_128(d) JSA_SUMS_64(d), JSA_SUMS_64(d + 32)

template <typename T, int kColumns>
struct Instruction;

// x0 to x6 number the asm operands that follow the accumulators. kAlongRows is the transpose flag:
// the operands in shared memory are MN-major, so the product sums along their rows. TF32 has none.
#define JSA_FLAG(x) ", %" #x
#define JSA_NO_FLAG(x) ""
#define JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, N, x0, x1, x2, x3, x4, x5, x6)                  \
  template <>                                                                                 \
  struct Instruction<T, N> {                                                                  \
    template <int kAlongRows>                                                                 \
    JSA_DEVICE static void from_shared(float* d, uint64_t a, uint64_t b, int accumulate) {    \
      asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #x2 ", 0;\n"                      \
                   "wgmma.mma_async.sync.aligned.m64n" #N NAME " {" JSA_NAMES_##N "}, %" #x0  \
                   ", %" #x1 ", add, 1, 1" FLAG(x3) FLAG(x3) ";\n}"                           \
                   : JSA_SUMS_##N(d) : "l"(a), "l"(b), "r"(accumulate), "n"(kAlongRows));     \
    }                                                                                         \
    template <int kAlongRows, int kAccumulate>                                                \
    JSA_DEVICE static void from_registers(float* d, const uint32_t* a, uint64_t b) {          \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N NAME                                \
                   " {" JSA_NAMES_##N "}, {%" #x0 ", %" #x1 ", %" #x2 ", %" #x3 "}, %" #x4    \
                   ", %" #x5 ", 1, 1" FLAG(x6) ";"                                            \
                   : JSA_SUMS_##N(d) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),    \
                     "n"(kAccumulate), "n"(kAlongRows));                                      \
    }                                                                                         \
  };

#define JSA_DEFINE_INSTRUCTIONS(T, NAME, FLAG)                          \
  JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, 32, 16, 17, 18, 19, 20, 21, 22) \
  JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, 48, 24, 25, 26, 27, 28, 29, 30) \
  JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, 64, 32, 33, 34, 35, 36, 37, 38) \
  JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, 96, 48, 49, 50, 51, 52, 53, 54) \
  JSA_DEFINE_INSTRUCTION(T, NAME, FLAG, 128, 64, 65, 66, 67, 68, 69, 70)

JSA_DEFINE_INSTRUCTIONS(__nv_bfloat16, "k16.f32.bf16.bf16", JSA_FLAG)
JSA_DEFINE_INSTRUCTIONS(__half, "k16.f32.f16.f16", JSA_FLAG)
JSA_DEFINE_INSTRUCTIONS(float, "k8.f32.tf32.tf32", JSA_NO_FLAG)
// clang-format on

template <int kColumns>
constexpr int kColumnsAtOnce = kColumns == 96 ? 96 : gcd(kColumns, 128);

JSA_DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JSA_DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

}  // namespace detail

// Waits until at most the latest kPending products are still running.
template <int kPending>
JSA_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers across this point: it does not know that
// the tensor cores use them until the wait. CUTLASS calls this warpgroup_fence_operand.
template <int kSize>
JSA_DEVICE void fence_registers(float (&fragment)[kSize]) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(fragment[i])::"memory");
}

template <int kSize>
JSA_DEVICE void fence_registers(uint32_t (&packed)[kSize]) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(packed[i])::"memory");
}

// result = a[first_row : first_row + 64] @ b.T, or with kAdds, +=
template <typename T, bool kAdds = false, typename A, typename B>
JSA_DEVICE void start_a_bt(float (&result)[B::kRows / 2], const A& a, int first_row, const B& b) {
  const Descriptor left = a.descriptor(first_row), right = b.descriptor();
  detail::begin_product();
  JSA_UNROLL
  for (int k = 0; k < A::kColumns; k += 16) {
    detail::Instruction<T, B::kRows>::template from_shared<0>(
        result, left.advanced(A::offset(0, k)), right.advanced(B::offset(0, k)), kAdds || k > 0);
  }
  detail::commit_product();
}

// The same with the warp's rows of `a` in registers, which spares shared memory's bandwidth.
template <typename T, bool kAdds = false, typename B>
JSA_DEVICE void start_a_bt(float (&result)[B::kRows / 2], const uint32_t (&a)[B::kColumns / 16][4],
                           const B& b) {
  using Instruction = detail::Instruction<T, B::kRows>;
  const Descriptor right = b.descriptor();
  detail::begin_product();
  Instruction::template from_registers<0, kAdds>(result, a[0], right.advanced(0));
  JSA_UNROLL
  for (int k = 16; k < B::kColumns; k += 16) {
    Instruction::template from_registers<0, 1>(result, a[k / 16], right.advanced(B::offset(0, k)));
  }
  detail::commit_product();
}

// result = a[:, a_column : a_column + 64].T @ b[:, b_column : b_column + 2 * kSize]
template <typename T, int kSize, typename A, typename B>
JSA_DEVICE void start_at_b(float (&result)[kSize], const A& a, int a_column, const B& b,
                           int b_column) {
  const Descriptor left = a.descriptor(0, a_column), right = b.descriptor(0, b_column);
  detail::begin_product();
  JSA_UNROLL
  for (int k = 0; k < A::kRows; k += 16) {
    detail::Instruction<T, 2 * kSize>::template from_shared<1>(
        result, left.advanced(A::offset(k, 0)), right.advanced(B::offset(k, 0)), k > 0);
  }
  detail::commit_product();
}

// sums += a @ b[:, b_column : b_column + 2 * kSize], with `a` packed in registers. It starts 16
// rows of `b` at a time, so that other work can go between them.
template <typename T, int kSize, typename B>
class SlicedProduct {
 public:
  JSA_DEVICE SlicedProduct(float (&sums)[kSize], uint32_t (&a)[B::kRows / 4], const B& b,
                           int b_column = 0)
      : sums_(sums), a_(a) {
    JSA_UNROLL
    for (int column = 0; column < 2 * kSize; column += kColumns)
      right_[column / kColumns] = b.descriptor(0, b_column + column);
    fence_registers(sums);
    fence_registers(a);
    detail::begin_product();
  }

  JSA_DEVICE void start_slice(int k) const {
    JSA_UNROLL
    for (int column = 0; column < 2 * kSize; column += kColumns) {
      detail::Instruction<T, kColumns>::template from_registers<1, 1>(
          sums_ + column / 2, a_ + k / 4, right_[column / kColumns].advanced(B::offset(k, 0)));
    }
    if (k + 16 == B::kRows) detail::commit_product();
  }

 private:
  static constexpr int kColumns = detail::kColumnsAtOnce<2 * kSize>;

  float* const sums_;
  const uint32_t* const a_;
  Descriptor right_[2 * kSize / kColumns];
};

// A SlicedProduct with all of its slices started at once.
template <typename T, int kSize, typename B>
JSA_DEVICE void start_add_a_b(float (&sums)[kSize], uint32_t (&a)[B::kRows / 4], const B& b,
                              int b_column = 0) {
  const SlicedProduct<T, kSize, B> product(sums, a, b, b_column);
  JSA_UNROLL
  for (int k = 0; k < B::kRows; k += 16) product.start_slice(k);
}

}  // namespace jsa::cuda::hopper
