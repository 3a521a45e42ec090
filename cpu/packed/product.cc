// Chooses a kernel for the packed product. Compiled once for each instruction set, which JSA_ISA
// names.
#include "cpu/packed/amx_multiplier.h"
#include "cpu/packed/blocks.h"
#include "cpu/packed/dots.h"
#include "cpu/packed/vector_multiplier.h"

namespace jsa::cpu::JSA_ISA {
namespace {

using Float = Native<float>;
#ifdef __AVX512BF16__
using ForBFloat16 = Pairs;
#else
using ForBFloat16 = Floats;
#endif

template <typename T, typename V, typename Result, typename Form = Floats>
Tasks<PackedParams> on_vectors(const PackedParams& p, int threads) {
  using Dots = DotProducts<T, V, Result, Form>;
  if (p.vectors <= Dots::kMostVectors) return Dots::tasks(p);
  return BlockProducts<T, V, Result, VectorMultiplier<Form>>::tasks(p, threads);
}

}  // namespace

Tasks<PackedParams> packed_product(const PackedParams& p, int threads) {
  const bool is_int8 = p.stored == Stored::kInt8;
  if (p.dtype == DType::kBFloat16) {
    return is_int8 ? on_vectors<BFloat16, Int8, Float, ForBFloat16>(p, threads)
                   : on_vectors<BFloat16, BFloat16, BFloat16, ForBFloat16>(p, threads);
  }
  if (p.dtype == DType::kFloat16) {
    return is_int8 ? on_vectors<Float16, Int8, Float>(p, threads)
                   : on_vectors<Float16, Float16, Float16>(p, threads);
  }
  switch (p.stored) {
    case Stored::kBFloat16:
      return on_vectors<Float, BFloat16, Float>(p, threads);
    case Stored::kFloat16:
      return on_vectors<Float, Float16, Float>(p, threads);
    case Stored::kFloat32:
      return on_vectors<Float, Float, Float>(p, threads);
    default:
      return on_vectors<Float, Int8, Float>(p, threads);
  }
}

#if defined(JSA_AMX) || defined(JSA_EMULATED_AMX)
Tasks<PackedParams> packed_product_on_tiles(const PackedParams& p, int threads) {
  // One or two vectors' dot products keep up with memory.
  if (p.dtype != DType::kBFloat16 || p.vectors <= 2) return packed_product(p, threads);
  return p.stored == Stored::kInt8
             ? BlockProducts<BFloat16, Int8, Float, AmxMultiplier>::tasks(p, threads)
             : BlockProducts<BFloat16, BFloat16, BFloat16, AmxMultiplier>::tasks(p, threads);
}
#endif

}  // namespace jsa::cpu::JSA_ISA
