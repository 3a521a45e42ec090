#pragma once

#include "cpu/kernels.h"

namespace jsa::cpu::JSA_ISA {

// Hands out scratch memory. Made with none, it only counts the bytes that are asked for.
class Arena {
 public:
  explicit Arena(void* start = nullptr) : start_(static_cast<char*>(start)) {}

  template <typename Real>
  Real* take(int64_t count) {
    Real* const block = start_ ? reinterpret_cast<Real*>(start_ + used_) : nullptr;
    used_ += ceil_div<size_t>(count * sizeof(Real), kScratchAlignment) * kScratchAlignment;
    return block;
  }

  size_t used() const { return used_; }

 private:
  char* start_;
  size_t used_ = 0;
};

// Tasks that run a Pass on each owner of results: a token, or a tile of tokens.
template <typename Pass, typename Params>
Tasks<Params> owner_tasks(const Params& p) {
  Arena arena;
  Pass{p, arena};
  return {Pass::owners(p).count_tasks(), arena.used(),
          [](const Params& p, int64_t task, void* scratch) {
            Arena arena(scratch);
            Pass pass(p, arena);
            Pass::owners(p).for_each(task, [&](auto owner) { pass.run(p, owner); });
          }};
}

}  // namespace jsa::cpu::JSA_ISA
