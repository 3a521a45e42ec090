// The division of labour in a persistent thread block. In the first warpgroup, one thread walks
// the plan and posts each step in a queue, and a thread of each other warp loads one operand.
// Two more warpgroups do the mathematics. All of them follow the same queue, so only the walker
// knows about plans, and it runs ahead of the rest.
#pragma once

#include "cuda/device/options.cuh"
#include "cuda/device/work.cuh"
#include "cuda/hopper/tma.cuh"

namespace jsa::cuda::hopper {

constexpr int kMathWarps = 8;
constexpr int kMathThreads = 32 * kMathWarps;
constexpr int kFirstMathWarp = 4;
constexpr int kThreads = 32 * kFirstMathWarp + kMathThreads;
constexpr int kMaxSharedBytes = 227 * 1024;

// Runs `serve(warp)` in one lane of each of the first four warps, and `do_math(its number)` in the
// rest. Every thread starts with 168 registers: the first warpgroup pays for what the others take.
template <int kMathRegisters, typename Serve, typename DoMath>
JSA_DEVICE void take_role(Serve serve, DoMath do_math) {
  const int role = warp();
  if (role < kFirstMathWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(3 * 168 - 2 * kMathRegisters));
    if (lane() == 0) serve(role);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    do_math(role - kFirstMathWarp);
  }
}

// Lets the two math warpgroups start products in turn. Group 1 passes first.
JSA_DEVICE void take_turn(int group) { sync_named<kMathThreads>(1 + group); }
JSA_DEVICE void pass_turn(int group) { arrive_named<kMathThreads>(2 - group); }

// Heads of 192 have values of 128, and all others have values as wide as their keys.
constexpr int value_size(int head_size) { return head_size == 192 ? 128 : head_size; }

// As `with_variant`, and with that further head size.
template <template <typename, int, Variant> class Config, typename Body>
cudaError_t with_shape(const AttentionParams& p, Body body) {
  if (p.query.width <= 128 || p.query.width > 192 || p.value.width > 128) {
    return with_variant<Config, Variant::kOptions>(p, body);
  }
  const auto with_type = [&](auto element) {
    using T = decltype(element);
    return p.scores.any_options() ? body(Config<T, 192, Variant::kOptions>{})
                                  : body(Config<T, 192, Variant::kPlain>{});
  };
  return p.dtype == DType::kFloat16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

enum StepFlag : uint32_t {
  kFirst = 1,    // of its work item
  kLast = 2,     // of its work item
  kPartial = 4,  // some pairs are dropped
  kNothing = 8,  // stands in for an item with no tiles; it starts past the last token
  kMasked = 16,  // not all of those are dropped by the plan
  kEnd = 32,     // no step: the block's work is over
};

struct PostedStep : Step {
  int batch, own_start;
  uint32_t flags;
  float sink;
  HeadFactors<__half> scores;  // the same for both 16-bit types; not in the plain variant
};

static __device__ const Words<kWordsPerRow> kNoPairs[kTile] = {};

// `plan_bits` is where the step's own can be read.
template <Axis kOwn, int kColumns>
JSA_DEVICE void load_kept(KeptEntries<kColumns>& kept, const Problem& p, const PostedStep& step,
                          uint32_t flags, Origin at, const uint32_t* plan_bits) {
  if (flags & kMasked) {
    kept.template load<kOwn>(p.masking, step.mask, at);
  } else if (flags & kPartial) {
    kept.load_plan_bits(plan_bits, at.own, at.streamed);
  }
}

class StepQueue {
 public:
  static constexpr int kDepth = 8;
  using TileBits = uint32_t[kTile * kWordsPerRow];
  using Place = Cursor<kDepth>;

  JSA_DEVICE void init(int loaders) { ring_.init(loaders + kMathThreads); }

  // Waits for the step, and returns its flags.
  JSA_DEVICE uint32_t wait(Place place) const {
    ring_.wait(place);
    return (*this)[place].flags;
  }

  JSA_DEVICE const PostedStep& operator[](Place place) const { return steps_[place.stage()]; }

  JSA_DEVICE void pop(Place& place) { ring_.release_each(place); }

  // The walker's whole job. Blocks draw their items from a counter that starts at zero. With
  // `staged_bits`, each step's bit mask comes with it, at its place there.
  template <Variant kVariant, Axis kOwn, int kStepRows>
  JSA_DEVICE void post_all(const AttentionParams& p, const TileLists& lists,
                           const Schedule& schedule, int* counter,
                           TileBits* staged_bits = nullptr) {
    Place place;
    for (int index = blockIdx.x; index < schedule.num_items;
         index = gridDim.x + (gridDim.x < schedule.num_items ? atomicAdd(counter, 1) : 0)) {
      const WorkItem item = schedule.item(p, lists, index);
      StepWalk<kOwn, kStepRows> walk(p, lists, item);
      Step step;
      uint32_t flags = kFirst;
      if (!walk.next(step)) {
        const int past_end = kOwn == Axis::kQuery ? p.key.tokens : p.query.tokens;
        step = {{kNoPairs->word, false, false}, item.first_head, ceil_div(past_end, kTile) * kTile};
        flags |= kNothing | kLast;
      }
      for (const PostedStep* previous = nullptr;; flags = 0) {
        Barrier& posted = ring_.acquire(place);
        PostedStep& slot = steps_[place.stage()];
        static_cast<Step&>(slot) = step;
        slot.batch = item.batch;
        slot.own_start = item.own_start;
        if (kOwn == Axis::kQuery && (flags & kFirst))
          slot.sink = sink_of<float>(p, item.batch, step.head);
        if (kVariant != Variant::kPlain && !(flags & kFirst) && previous->head == step.head) {
          slot.scores = previous->scores;
        } else if (kVariant != Variant::kPlain) {
          slot.scores = HeadFactors<__half>::of(p, item.batch, step.head);
          // There are no draws past the last token. Any others will do.
          if (flags & kNothing) slot.scores.key_draws -= step.start;
        }
        if (step.mask.partial()) flags |= kPartial;
        if (step.mask.masked()) flags |= kMasked;
        if (!(flags & kNothing) && !walk.next(step)) flags |= kLast;
        slot.flags = flags;
        if (staged_bits && (flags & (kPartial | kMasked)) == kPartial) {
          posted.arrive_expecting(sizeof(TileBits));
          load_array(staged_bits[place.stage()], slot.mask.plan_bits, posted);
        } else {
          posted.arrive();
        }
        place.advance();
        previous = &slot;
        if (flags & kLast) break;
      }
    }
    Barrier& posted = ring_.acquire(place);
    steps_[place.stage()].flags = kEnd;
    posted.arrive();
  }

  // A loader's whole job: `load(step)` for each step, from lane 0.
  template <typename Load>
  JSA_DEVICE void for_each(Load load) {
    for (Place place;;) {
      ring_.wait(place);
      const PostedStep step = (*this)[place];
      if (step.flags & kEnd) return;
      ring_.release_each(place);
      load(step);
    }
  }

 private:
  Ring<kDepth> ring_;
  PostedStep steps_[kDepth];
};

template <typename Tile, int kStages>
JSA_DEVICE void load_next(Tile (&tiles)[kStages], Ring<kStages>& ring, Cursor<kStages>& place,
                          const CUtensorMap& map, TileOrigin origin) {
  Barrier& loaded = ring.acquire(place);
  loaded.arrive_expecting(sizeof(Tile));
  load_tile(tiles[place.stage()], map, origin, loaded);
  place.advance();
}

template <typename Tile, int kStages>
JSA_DEVICE void load_by_key(const AttentionParams& p, const Tensor& tensor, const CUtensorMap& map,
                            StepQueue& steps, Tile (&tiles)[kStages], Ring<kStages>& ring) {
  Cursor<kStages> place;
  steps.for_each([&](const PostedStep& step) {
    load_next(tiles, ring, place, map,
              {tensor.batch(step.batch), step.start, p.key_head(step.head)});
  });
}

// Clearing the counter is a launch of its own, which a short call would notice.
inline cudaError_t clear_counter_if_used(const Schedule& schedule, const Launch& launch) {
  if (schedule.num_items <= launch.multiprocessors) return cudaSuccess;
  return cudaMemsetAsync(launch.workspace.counter, 0, sizeof(int), launch.stream);
}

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
