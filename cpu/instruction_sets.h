#pragma once

#include <string_view>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/kernels.h"

namespace jsa::cpu {

struct InstructionSet {
  std::string_view name;
  Kernels (*kernels)();
};

// Those that this processor has, fastest first.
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
          sets.push_back({"avx512bf16", [] {
                            Kernels kernels = avx512::kernels();
                            kernels.packed_product = avx512bf16::packed_product;
                            return kernels;
                          }});
        }
        sets.push_back({"avx512", avx512::kernels});
      }
      sets.push_back({"avx2", avx2::kernels});
    }
#endif
    sets.push_back({"baseline", baseline::kernels});
    return sets;
  }();
  return available;
}

}  // namespace jsa::cpu
