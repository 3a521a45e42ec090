// The steps that a thread block's scheduler posts. Producers and consumers follow this queue, so
// they know nothing of plans.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/device/work.cuh"
#include "cuda/hopper/roles.cuh"
#include "cuda/hopper/tma.cuh"

namespace jsa::cuda::hopper {

enum StepFlag : uint32_t {
  kFirst = 1,      // the first step of its work item
  kLast = 2,       // the last step of its work item
  kPartial = 4,    // some pairs are dropped
  kNoTiles = 8,    // the dummy step of an item with no tiles; it starts past the last place
  kMasked = 16,    // run-time masking drops pairs, beyond the plan's bit mask
  kLarge = 32,     // backward: its queries may have a large row; see saved_softmax.cuh
  kExcludes = 64,  // key_mask excludes some keys of its tile
  kEnd = 128,      // no step: the block's work is over
};

struct PostedStep : Step {
  int batch, own_start;
  uint32_t flags;
  float sink;
  uint32_t key_mask[kWordsPerRow];  // with kExcludes
  // With a program, the head's HeadScores. The launcher sizes shared memory without knowing the
  // program, so consumers compute the matrices of any tables beyond kMostMatrices themselves.
  static constexpr int kMostMatrices = 7;
  float scale;
  int matrices[kMostMatrices];

  JSA_DEVICE HeadScores<float> scores(const Problem& p, const Tables& tables) const {
    HeadScores<float> scores = HeadScores<float>::of(p, tables, batch, head);
    if (Program::kIsCompiled) scores.scale = scale;
    JSA_UNROLL
    for (int n = 0; n < lesser(Program::kTables, kMostMatrices); ++n)
      scores.matrices[n] = matrices[n];
    return scores;
  }

  // Copies the tile's key_mask into the step, so that consumers do not wait on global memory for
  // it. Clears `by_pair` if no other masking array applies. Returns the flags to add.
  JSA_DEVICE uint32_t post_key_mask(const Masking& masking, int first_key) {
    const auto words = *reinterpret_cast<const Words<kWordsPerRow>*>(
        key_mask_bits(masking, batch) + first_key / kTile * kWordsPerRow);
    memcpy(key_mask, &words, sizeof(words));
    mask.by_pair =
        masking.num_matrices || masking.ranges || masking.query_ids || masking.by_program;
    return ~(words.word[0] & words.word[1] & words.word[2] & words.word[3]) ? kExcludes | kPartial
                                                                            : 0;
  }

  JSA_DEVICE void post(const HeadScores<float>& scores) {
    scale = scores.scale;
    JSA_UNROLL
    for (int n = 0; n < lesser(Program::kTables, kMostMatrices); ++n)
      matrices[n] = scores.matrices[n];
  }
};

// Reads the step's mask into `kept`. `plan_bits` is the step's bit mask, or a shared copy of it.
template <Axis kOwn, int kColumns>
JSA_DEVICE void load_kept(KeptEntries<kColumns>& kept, const Problem& p, const PostedStep& step,
                          uint32_t flags, Origin at, const uint32_t* plan_bits) {
  if (flags & kMasked) {
    kept.template load<kOwn>(p.masking, step.mask, at);
  } else if ((flags & kPartial) && (!(flags & kExcludes) || step.mask.plan_bits)) {
    kept.load_plan_bits(plan_bits, at.own, at.streamed);
  }
  if (!(flags & kExcludes)) return;
  if (kOwn == Axis::kQuery) kept.keep_columns(step.key_mask + at.streamed % kTile / 32);
  if (kOwn == Axis::kKey) kept.keep_rows(step.key_mask[at.own % kTile / 32] >> at.own % 32);
}

class StepQueue {
 public:
  static constexpr int kDepth = 8;
  using TileBits = uint32_t[kTile * kWordsPerRow];
  using State = Cursor<kDepth>;

  JSA_DEVICE void init(int producers) { ring_.init(32 * producers + kConsumerThreads); }

  // Waits for the step, and returns its flags.
  JSA_DEVICE uint32_t wait(State cursor) const {
    ring_.wait(cursor);
    return (*this)[cursor].flags;
  }

  JSA_DEVICE const PostedStep& operator[](State cursor) const { return steps_[cursor.stage()]; }

  JSA_DEVICE void pop(State& cursor) { ring_.release_each(cursor); }

  // Waits for a free slot, calls `fill(step, barrier)` on it, and announces it.
  template <typename Fill>
  JSA_DEVICE void post(State& cursor, Fill fill) {
    Barrier& posted = ring_.acquire(cursor);
    fill(steps_[cursor.stage()], posted);
    posted.arrive();
    cursor.advance();
  }

  // The step that was posted `back` steps before the cursor, for `back` up to kDepth.
  JSA_DEVICE const PostedStep& before(State cursor, int back) const {
    return steps_[(cursor.stage() - back) % kDepth];
  }

  // A producer's loop: calls `load(step)` for each step.
  template <typename Load>
  JSA_DEVICE void for_each(Load load) {
    for (State cursor;;) {
      ring_.wait(cursor);
      const PostedStep step = (*this)[cursor];
      if (step.flags & kEnd) return;
      ring_.release_each(cursor);
      load(step);
    }
  }

 private:
  Ring<kDepth> ring_;
  PostedStep steps_[kDepth];
};

}  // namespace jsa::cuda::hopper
