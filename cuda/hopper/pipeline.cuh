// mbarriers, and the producer-consumer pipelines that they guard.
#pragma once

#include "cuda/device/fragment.cuh"

namespace jsa::cuda::hopper {

// True in one lane of the warp. Unlike a test of the lane, it needs no register and no branch.
JSA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// An mbarrier: a phase ends when its arrivals are in and its expected bytes have landed.
class Barrier {
 public:
  JSA_DEVICE uint32_t address() const { return shared_address(&state_); }

  JSA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  JSA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  JSA_DEVICE void expect_bytes(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // The phase also waits for the cp.async copies that this thread has started.
  JSA_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  JSA_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A thread's stage and phase parity in a Ring, like CUTLASS's PipelineState.
template <int kStages>
class Cursor {
 public:
  JSA_DEVICE uint32_t stage() const { return count_ % kStages; }
  JSA_DEVICE uint32_t parity() const { return count_ / kStages % 2; }

  JSA_DEVICE void advance() {
    ++count_;
    if ((kStages & (kStages - 1)) && count_ == 2 * kStages) count_ = 0;
  }

 private:
  uint32_t count_ = 0;
};

// A circular buffer's full and empty barriers. Producers fill the stages in turn; consumers read.
template <int kStages>
class Ring {
 public:
  using State = Cursor<kStages>;

  JSA_DEVICE void init(int readers, int producers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producers);
      empty_[stage].init(readers);
    }
  }

  // Waits until the stage is free, and returns the barrier that announces its contents.
  JSA_DEVICE Barrier& acquire(State cursor) {
    empty_[cursor.stage()].wait(cursor.parity() ^ 1);
    return full_[cursor.stage()];
  }

  // For a producer that has work to do before it needs the stage.
  JSA_DEVICE auto acquire_later(State cursor) {
    return [this, cursor]() -> Barrier& { return acquire(cursor); };
  }

  // A whole producer warp calls this, once it has started all of the stage's loads.
  JSA_DEVICE void commit(State& cursor) {
    __syncwarp();
    if (elect_one()) full_[cursor.stage()].arrive();
    cursor.advance();
  }

  // The same with an arrival from each thread, for stages that threads write directly.
  JSA_DEVICE void commit_each(State& cursor) {
    full_[cursor.stage()].arrive();
    cursor.advance();
  }

  JSA_DEVICE void wait(State cursor) const { full_[cursor.stage()].wait(cursor.parity()); }

  // Frees the stage with one arrival for the whole warp, once its wgmmas have read the stage.
  JSA_DEVICE void release(State& cursor) {
    if (elect_one()) empty_[cursor.stage()].arrive();
    cursor.advance();
  }

  // Frees the stage with an arrival from each thread, for stages that threads read directly:
  // compute-sanitizer's racecheck cannot follow a release that passes through another lane.
  JSA_DEVICE void release_each(State& cursor) {
    empty_[cursor.stage()].arrive();
    cursor.advance();
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Makes this thread's writes to shared memory visible to tensor cores and TMA.
JSA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits for this thread's cp.async copies, and makes them visible to the tensor cores.
JSA_DEVICE void wait_for_own_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  fence_async_proxy();
}

// Named barriers among `kThreads` threads. Barrier 0 belongs to __syncthreads.
template <int kThreads>
JSA_DEVICE void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
JSA_DEVICE void arrive_named(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace jsa::cuda::hopper
