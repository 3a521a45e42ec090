// Warp specialisation. The first warpgroup has the scheduler and three producers, a warp for each
// operand. Two more warpgroups, the consumers, do the mathematics.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace jsa::cuda::hopper {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kFirstConsumerWarp = 4;
constexpr int kThreads = 32 * kFirstConsumerWarp + kConsumerThreads;
constexpr int kMaxSharedBytes = 227 * 1024;

// kBare has no masking and no addresses. A warp scheduler has only two consumer warps, so on short
// block rows even a branch that is not taken shows in the time.
enum class Variant { kBare, kPlain };

// For a consumer's lambda: across a function call, ptxas runs the products one by one.
#define JSA_INLINED __attribute__((always_inline))

// Runs `schedule()` in one thread, `produce(1 to 3)` in three warps, and `consume(0 to 7)` in the
// rest. Every thread starts with 168 registers: the first warpgroup pays for what the others take.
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

// Ping-pong: the two consumer warpgroups start products in turn. Group 1 passes first.
JSA_DEVICE void take_turn(int group) { sync_named<kConsumerThreads>(1 + group); }
JSA_DEVICE void pass_turn(int group) { arrive_named<kConsumerThreads>(2 - group); }

// Heads of 192 have values of 128, and all others have values as wide as their keys.
constexpr int value_size(int head_size) { return head_size == 192 ? 128 : head_size; }

// The block's shared memory, with its barriers initialised by `Storage::init`.
template <typename Storage>
JSA_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  Storage& storage = *reinterpret_cast<Storage*>(shared_bytes);
  if (threadIdx.x == 0) {
    storage.init();
    fence_async_proxy();
  }
  __syncthreads();
  return storage;
}

}  // namespace jsa::cuda::hopper
