// The buffers and barriers through which the warps of Hopper's prefill talk.
// In shared memory a head is cut into slabs of 64 dimensions, each a stack of swizzled 128-byte rows.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "ops/attention/cuda/launches.cuh"

namespace fdops::cuda::hopper {

constexpr int kRows = HopperTiling::kSize;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 512;

// All that the kernel is specialised on. Q and K are padded with zeros to kDim, and V to kValueDim.
template <typename Activation, typename Stored, int kPaddedDim, Variant kCalls, int kPaddedValueDim = kPaddedDim>
struct Config {
  using T = Activation;
  using Cache = Stored;
  static constexpr bool kQuantized = sizeof(Cache) == 1;
  static constexpr bool kSplitQ = kSplitsQueries<T, Cache>;
  static constexpr bool kWidensKeys = kQuantized && !kSplitQ;
  using Operand = std::conditional_t<kQuantized, half, T>;  // 8-bit values widen cheaply only to float16
  static constexpr int kDim = kPaddedDim;
  static constexpr int kValueDim = kPaddedValueDim;  // at most kDim
  static constexpr Variant kVariant = kCalls;
  static constexpr bool kDense = kVariant == Variant::kDense;
  static constexpr int kSlabs = ceil_div(kDim, 64);
  static constexpr int kValueSlabs = ceil_div(kValueDim, 64);
  static constexpr int kKeys = kDim <= 128 ? 128 : 64;  // in a stage

  static constexpr int kQueryStages = kDim <= 128 ? 2 : 1;
  static constexpr int kStages = kDim > 64 ? 2 : kSplitQ ? 3 : 4;
  static constexpr int kBoxColumns = kQuantized ? ceil_div(kSlabs, 2) : kSlabs;  // of 128 bytes, in a cache
  // With a split Q, a stage of K holds the bytes of K and then those of V.
  static constexpr int kKeySlabs = kSplitQ ? 2 * kBoxColumns : kSlabs;
  static constexpr int kOutSlabs = kValueSlabs == 4 ? 2 : kValueSlabs;  // the widest result goes in two rounds

  // Widening takes the warps that would transform Q, and a single stage of Q would keep the consumers waiting.
  static constexpr bool kMayTransform = !kDense && !kQuantized && kQueryStages > 1;
  static constexpr int kQueryWarps = kQuantized ? 2 : 4;
};

// Buffers that one role fills and another empties, in turn. Each role counts the turns for itself.
template <int kSize>
struct Ring {
  Barrier full_barriers[kSize];
  Barrier empty_barriers[kSize];

  __device__ void init(int fillers, int emptiers) {
    for (Barrier& barrier : full_barriers) barrier.init(fillers);
    for (Barrier& barrier : empty_barriers) barrier.init(emptiers);
  }
  __device__ static int index(unsigned turn) { return turn % kSize; }
  __device__ Barrier& full(unsigned turn) { return full_barriers[index(turn)]; }
  __device__ Barrier& empty(unsigned turn) { return empty_barriers[index(turn)]; }
  __device__ bool is_full(unsigned turn) { return full(turn).test_wait(turn / kSize % 2); }
  __device__ void wait_full(unsigned turn) { full(turn).wait(turn / kSize % 2); }
  __device__ void wait_empty(unsigned turn) { empty(turn).wait(turn / kSize % 2 ^ 1); }
};

// A piece, with what the consumers need to know worked out for them. One with no rows ends the work.
struct Task : Piece {
  int last_stage;              // a stage is named by its first key
  int plain_begin, plain_end;  // the keys that every row sees
  int busy_rows;               // those of the warpgroups that multiply
};

// More than can lie between the scheduler and the consumers, so the scheduler never waits for a free place.
constexpr int kTasks = 16;

// Indices of Shared::stages.
constexpr int kK = 0;
constexpr int kV = 1;

// The stages of K or of V.
template <typename C>
struct Stages {
  Ring<C::kStages> ring;
  Barrier landed[C::kStages];  // where a warp has work to do on a stage between TMA and the consumers
};

template <typename C>
struct Shared {
  using Slab = char[C::kKeys * 128];

  char q[C::kQueryStages][C::kSlabs][kRows * 128];
  Slab keys[C::kStages][C::kKeySlabs];
  Slab values[C::kStages][C::kSlabs];
  char out[C::kOutSlabs][kRows * 128];
  alignas(16) float q_norm[C::kSlabs * 64];
  float q_factors[C::kQueryStages][kRows];  // with an 8-bit cache, what each row's scores are multiplied by
  Task tasks[kTasks];

  Ring<kTasks> task_ring;  // a task is "empty" once the copy of its keys nears its end
  Ring<C::kQueryStages> q_ring;
  Stages<C> stages[2];
  Barrier first_keys_landed;  // completes once

  __device__ const Task& task(unsigned turn) const { return tasks[turn % kTasks]; }
  __device__ Slab* stage(int which, unsigned turn) {
    return which == kK ? keys[turn % C::kStages] : values[turn % C::kStages];
  }
};

}  // namespace fdops::cuda::hopper
