#pragma once

#include <string_view>
#include <vector>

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
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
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
