// The scheduler of a persistent thread block: one thread that draws work items, walks their part of
// the plan, and posts each step.
#pragma once

#include "cuda/hopper/step_queue.cuh"

namespace jsa::cuda::hopper {

static __device__ const Words<kWordsPerRow> kNoPairs[kTile] = {};

template <Axis kOwn, int kStepRows>
class Scheduler {
 public:
  // Given `staged_bits`, each step's bit mask is copied there, at the step's stage.
  JSA_DEVICE Scheduler(const AttentionParams& p, const Tables& tables, const TileLists& lists,
                       StepQueue& queue, StepQueue::TileBits* staged_bits = nullptr)
      : p_(p), tables_(tables), lists_(lists), queue_(queue), staged_bits_(staged_bits) {}

  // A block's first item is blockIdx.x, and it draws later ones from a counter that starts at zero.
  // All steps get the flags in `always`.
  JSA_DEVICE void post_all(const Schedule& schedule, int* counter, uint32_t always = 0) {
    const int blocks = gridDim.x;
    int left = 0;  // items after `index` that the block has drawn
    for (int index = blockIdx.x; index < schedule.num_items;) {
      const int steps = post_item(schedule.item(p_, lists_, index), always);
      const bool can_repeat = kOwn == Axis::kQuery && steps <= StepQueue::kDepth;
      if (left && can_repeat) {
        const int heads = lesser(left, schedule.further_heads(p_, lists_, index));
        left -= heads, index += heads;
        repeat(steps, heads);
      }
      if (left) {
        --left, ++index;
        continue;
      }
      if (blocks >= schedule.num_items) break;
      if (can_repeat) left = items_to_draw(schedule, index) - 1;
      index = blocks + atomicAdd(counter, left + 1);
    }
    queue_.post(cursor_, [](PostedStep& slot, Barrier&) { slot.flags = kEnd; });
  }

 private:
  static constexpr int kMostDrawn = 8, kDrawsLeft = 3;

  // One thread takes about as long to walk a short block row as the consumers to compute it. So it
  // draws adjacent items, which are the same row in further heads, and repeats its steps for them.
  // So that the blocks finish together, it leaves each of them kDrawsLeft such draws.
  JSA_DEVICE int items_to_draw(const Schedule& schedule, int index) {
    if (!most_drawn_) most_drawn_ = has_short_shared_rows() ? kMostDrawn : 1;
    int count = most_drawn_;
    while (count > 1 && schedule.num_items - index < kDrawsLeft * count * int(gridDim.x))
      count /= 2;
    return count;
  }

  // Returns the number of steps.
  JSA_DEVICE int post_item(const WorkItem& item, uint32_t always) {
    StepWalk<kOwn, kStepRows> walk(p_, lists_, item);
    Step step;
    uint32_t flags = kFirst;
    if (!walk.next(step)) {
      const int past_end = (kOwn == Axis::kQuery ? p_.key : p_.query).places();
      step = {{kNoPairs->word, false, false}, item.first_head, ceil_div(past_end, kTile) * kTile};
      flags |= kNoTiles | kLast;
    }
    for (int steps = 1;; ++steps, flags = 0) {
      queue_.post(cursor_, [&](PostedStep& slot, Barrier& posted) {
        static_cast<Step&>(slot) = step;
        slot.batch = item.batch;
        slot.own_start = item.own_start;
        add_head(slot, flags);
        if (step.mask.by_pair && p_.masking.key_mask)
          flags |=
              slot.post_key_mask(p_.masking, kOwn == Axis::kQuery ? step.start : item.own_start);
        if (slot.mask.partial()) flags |= kPartial;
        if (slot.mask.masked()) flags |= kMasked;
        if (!(flags & kNoTiles) && !walk.next(step)) flags |= kLast;
        slot.flags = flags | always;
        stage_bits(slot, posted);
      });
      if (flags & kLast) return steps;
    }
  }

  // Whether all heads have the same steps, and the queue holds those of the longest block row.
  JSA_DEVICE bool has_short_shared_rows() const {
    const Table& codes = p_.masking.side(kOwn).codes;
    const bool is_shared = lists_.heads * lists_.batch.count == 1 && lists_.bits.heads == 1 &&
                           (!codes || codes.heads == 1);
    return is_shared && tiles_in_longest_row(lists_) <= StepQueue::kDepth * kStepRows / kTile;
  }

  // Posts the latest `steps` again, for each of the next `heads`.
  JSA_DEVICE void repeat(int steps, int heads) {
    JSA_LOOP
    for (int n = steps * heads; n > 0; --n) {
      queue_.post(cursor_, [&](PostedStep& slot, Barrier& posted) {
        slot = queue_.before(cursor_, steps);
        ++slot.head;
        add_head(slot, slot.flags);
        stage_bits(slot, posted);
      });
    }
  }

  JSA_DEVICE void add_head(PostedStep& slot, uint32_t flags) const {
    if (kOwn == Axis::kQuery && (flags & kFirst))
      slot.sink = sink_of<float>(p_, slot.batch, slot.head);
    if constexpr (Program::kIsCompiled) {
      const PostedStep& previous = queue_.before(cursor_, 1);
      slot.post(!(flags & kFirst) && previous.head == slot.head
                    ? previous.scores(p_, tables_)
                    : HeadScores<float>::of(p_, tables_, slot.batch, slot.head));
    }
  }

  JSA_DEVICE void stage_bits(const PostedStep& slot, Barrier& posted) const {
    if (staged_bits_ && slot.mask.plan_bits && !(slot.flags & kMasked))
      load_array(staged_bits_[cursor_.stage()], slot.mask.plan_bits, posted);
  }

  const AttentionParams& p_;
  const Tables& tables_;
  const TileLists& lists_;
  StepQueue& queue_;
  StepQueue::TileBits* const staged_bits_;
  StepQueue::State cursor_;
  int most_drawn_ = 0;  // found on first use, to keep its loads off the first item's path
};

}  // namespace jsa::cuda::hopper
