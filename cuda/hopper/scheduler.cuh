// The scheduler of a persistent thread block: one thread that walks the plan and posts each step in
// a queue. Producers and consumers follow that queue, so they know nothing of plans.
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

static __device__ const Words<kWordsPerRow> kNoPairs[kTile] = {};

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

  // The scheduler's loop. A block's first item is blockIdx.x, and it draws later ones from an
  // atomic counter that starts at zero. Given `staged_bits`, each step's bit mask is copied there,
  // at the step's stage. All steps get the flags in `always`.
  template <Axis kOwn, int kStepRows>
  JSA_DEVICE void post_all(const AttentionParams& p, const Tables& tables, const TileLists& lists,
                           const Schedule& schedule, const Workspace& workspace,
                           TileBits* staged_bits = nullptr, uint32_t always = 0) {
    State cursor;
    for (int index = blockIdx.x; index < schedule.num_items;
         index =
             gridDim.x + (gridDim.x < schedule.num_items ? atomicAdd(workspace.counter, 1) : 0)) {
      const WorkItem item = schedule.item(p, lists, index);
      StepWalk<kOwn, kStepRows> walk(p, lists, item);
      Step step;
      uint32_t flags = kFirst;
      if (!walk.next(step)) {
        const int past_end = (kOwn == Axis::kQuery ? p.key : p.query).places();
        step = {{kNoPairs->word, false, false}, item.first_head, ceil_div(past_end, kTile) * kTile};
        flags |= kNoTiles | kLast;
      }
      for (const PostedStep* previous = nullptr;; flags = 0) {
        Barrier& posted = ring_.acquire(cursor);
        PostedStep& slot = steps_[cursor.stage()];
        static_cast<Step&>(slot) = step;
        slot.batch = item.batch;
        slot.own_start = item.own_start;
        if (kOwn == Axis::kQuery && (flags & kFirst))
          slot.sink = sink_of<float>(p, item.batch, step.head);
        if constexpr (Program::kIsCompiled) {
          slot.post(previous && previous->head == step.head
                        ? previous->scores(p, tables)
                        : HeadScores<float>::of(p, tables, item.batch, step.head));
        }
        if (step.mask.by_pair && p.masking.key_mask)
          flags |=
              slot.post_key_mask(p.masking, kOwn == Axis::kQuery ? step.start : item.own_start);
        if (slot.mask.partial()) flags |= kPartial;
        if (slot.mask.masked()) flags |= kMasked;
        if (!(flags & kNoTiles) && !walk.next(step)) flags |= kLast;
        slot.flags = flags | always;
        if (staged_bits && slot.mask.plan_bits && !(flags & kMasked)) {
          load_array(staged_bits[cursor.stage()], slot.mask.plan_bits, posted);
        }
        posted.arrive();
        cursor.advance();
        previous = &slot;
        if (flags & kLast) break;
      }
    }
    Barrier& posted = ring_.acquire(cursor);
    steps_[cursor.stage()].flags = kEnd;
    posted.arrive();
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
