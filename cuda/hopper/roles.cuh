// Warp specialisation. The first warpgroup has the scheduler warp and three producer warps, which
// load the operands. Two more warpgroups, the consumers, run the products and the softmax.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace jsa::cuda::hopper {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kFirstConsumerWarp = 4;
constexpr int kThreads = 32 * kFirstConsumerWarp + kConsumerThreads;

// For a consumer's lambda: across a function call, ptxas serialises the wgmmas.
#define JSA_INLINED __attribute__((always_inline))

// Runs `schedule()` in one thread, `produce(1 to 3)` in three warps, and `consume(0 to 7)` in the
// rest. Every thread starts with 168 registers, and the first warpgroup gives up those that the
// consumers gain.
template <int kConsumerRegisters, typename Schedule, typename Produce, typename Consume>
JSA_DEVICE void take_role(Schedule schedule, Produce produce, Consume consume) {
  const int role = warp();
  if (role < kFirstConsumerWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(3 * 168 - 2 * kConsumerRegisters));
    if (role > 0) {
      produce(role);
    } else if (lane() == 0) {
      schedule();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume(role - kFirstConsumerWarp);
  }
}

// Ping-pong on named barriers 1 and 2: the consumer warpgroups start their products in turn.
// Group 1 must call `pass_turn` once at the start, so that group 0 goes first.
JSA_DEVICE void take_turn(int group) { sync_named<kConsumerThreads>(1 + group); }
JSA_DEVICE void pass_turn(int group) { arrive_named<kConsumerThreads>(2 - group); }

}  // namespace jsa::cuda::hopper
