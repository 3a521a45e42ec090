#pragma once

#include <string_view>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#ifdef JSA_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/kernels.h"

namespace jsa::cpu {

struct InstructionSet {
  std::string_view name;
  Kernels (*kernels)();
};

template <auto kKernels, auto kPackedProduct, bool kHasAmx = false>
Kernels with_packed_product() {
  Kernels kernels = kKernels();
  kernels.packed_product = kPackedProduct, kernels.has_amx = kHasAmx;
  return kernels;
}

#ifdef JSA_AMX
// Linux gives a process the tile registers only if it asks, and may refuse.
inline bool is_granted_amx() {
  constexpr unsigned kTilesAndBFloat16 = 1u << 24 | 1u << 22;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// The instruction sets that this processor has, fastest first.
inline const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> available = [] {
    std::vector<InstructionSet> sets;
#ifdef __x86_64__
    // GCC 10 and Clang 14 do not know "f16c" in __builtin_cpu_supports.
    unsigned eax, ebx, ecx, edx;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bf16")) {
#ifdef JSA_AMX
          if (is_granted_amx())
            sets.push_back(
                {"amx",
                 with_packed_product<avx512::kernels, avx512bf16::packed_product_on_tiles, true>});
#endif
          sets.push_back(
              {"avx512bf16", with_packed_product<avx512::kernels, avx512bf16::packed_product>});
        }
        sets.push_back({"avx512", avx512::kernels});
      }
      sets.push_back({"avx2", avx2::kernels});
    }
#endif
    sets.push_back({"baseline", baseline::kernels});
    sets.push_back(
        {"emulated_amx",
         with_packed_product<baseline::kernels, baseline::packed_product_on_tiles, true>});
    return sets;
  }();
  return available;
}

}  // namespace jsa::cpu
