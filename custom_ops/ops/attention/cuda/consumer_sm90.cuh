// The warps of Hopper's prefill that multiply and take the softmax.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "ops/attention/cuda/mma_sm90.cuh"
#include "ops/attention/cuda/pipeline_sm90.cuh"
#include "ops/attention/cuda/results.cuh"

namespace fdops::cuda::hopper {

template <typename C>
class Consumer {
  using Operand = typename C::Operand;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kDim = C::kDim;
  static constexpr int kValueDim = C::kValueDim;
  static constexpr int kKeys = C::kKeys;
  // ptxas takes no instruction wider than a thread's registers at launch.
  static constexpr int kN = kValueDim == 192 ? 64 : smaller(kValueDim, 128);
  // How many pairs of weights are worked out while P V runs. Tuned on an H100, where 12 is 5% slower and 16 spills.
  static constexpr int kEarlyPairs = kDim == 96 || kDim == 128 ? 14 : 0;
  static constexpr bool kAddsHalves = kDim <= 96 && C::kQuantized && std::is_same_v<typename C::T, nv_bfloat16>;

 public:
  __device__ Consumer(const Job& p, Shared<C>& shared)
      : p_(p), shared_(shared), scale_(p), warp_(__shfl_sync(kAllLanes, threadIdx.x / 32 - 8, 0)) {
    set_to_zero(values_);
    set_to_zero(weights_);
  }

  __device__ __forceinline__ void run() {
    if (warp_ == kConsumerWarps - 1) report_first_keys();
    if (!await_task()) return;
    if (warp_ >= 4) pass_turn();
    for (bool new_task = true;;) {
      full_step(new_task);
      if (shared_.task(task_turn_).busy_rows <= warp_ / 4 * 64) {
#pragma unroll 1
        while (key_ > first_key_) idle_step();
      }
      while (plain_begin_ < key_ && key_ <= plain_end_) plain_steps();
      new_task = key_ <= first_key_;
      key_ -= kKeys;
      task_turn_ += new_task;
      if (new_task && !await_task()) break;
    }
    last_step();
  }

 private:
  __device__ __forceinline__ void report_first_keys() {
    shared_.task_ring.wait_full(0);
    if (shared_.task(0).tile.count > 0) (C::kWidensKeys ? shared_.stages[kK].landed[0] : ring(kK).full(0)).wait(0);
    arrive_as_warp(shared_.first_keys_landed);
  }

  // Waits for the next task's Q. Returns false when the work is done.
  __device__ __forceinline__ bool await_task() const {
    shared_.q_ring.wait_full(task_turn_);
    return shared_.task(task_turn_).tile.count > 0;
  }

  // A step that may mask its keys, and may begin a task and end the one before.
  __device__ __forceinline__ void full_step(bool new_task) {
    const bool has_values = turn_ > 0;
    const bool ends_task = new_task && has_values;
    RowEnd ends[2];
    if (ends_task) begin_row_ends(ends);
    ring(kK).wait_full(turn_);
    issue(has_values);

    float factors[2] = {};
    if (ends_task) end_softmax(ends, factors);
    if (new_task) begin_task(shared_.task(task_turn_));
    await_scores();
    release_keys();
    scale_.cap(scores_);
    visible_.mask(scores_, key_);
    softmax_.update(scores_, scale_);
    await_values(has_values);
    pack_weights<Operand>(weights_, scores_);
    if (!new_task) softmax_.correct(values_);
    if (ends_task) store(factors);
    accumulates_ = !new_task;
  }

  // The last task's last P V.
  __device__ __forceinline__ void last_step() {
    RowEnd ends[2];
    begin_row_ends(ends);
    if (warp_ < 4) await_turn();  // which was passed, and must be taken
    pin_registers(values_);
    pin_registers(weights_);
    multiply_values(values_descriptor());
    float factors[2] = {};
    end_softmax(ends, factors);
    await_values(true);
    store(factors);
  }

  // Steps whose keys every row sees. A branch costs a warp tens of cycles, so one vote decides that nothing is in the
  // way of the next step.
  __device__ __forceinline__ void plain_steps() {
    ring(kK).wait_full(turn_);
    float sums[2];
    bool may_go_on;
    do {
      key_ -= kKeys;
      issue(true);
      accumulates_ = true;
      await_scores();
      scale_.cap(scores_);
      if constexpr (kEarlyPairs > 0) {
        // P V still reads the last weights, so the first of the next ones wait in registers of their own.
        uint32_t early[kEarlyPairs];
        softmax_.template bet<Operand, 0, kEarlyPairs, kAddsHalves>(early, sums, scores_, scale_);
        pin_registers(early);
        release_keys();  // its branch also keeps ptxas from moving the wait for P V above them
        await_values(true);
        // Never taken. Without a branch here, ptxas puts the release of V off until after the softmax.
        if (first_key_ < 0) return;
#pragma unroll
        for (int i = 0; i < kEarlyPairs; ++i) weights_[i] = early[i];
      } else {
        release_keys();
        await_values(true);
        if (kDim > 128 && first_key_ < 0) return;
      }
      softmax_.template bet<Operand, kEarlyPairs, kKeys / 4, kAddsHalves>(weights_, sums, scores_, scale_);
      may_go_on = ring(kK).is_full(turn_) & (plain_begin_ < key_);
    } while (softmax_.wins(sums, may_go_on));

    if (softmax_.wins(sums)) return;
    softmax_.update(scores_, scale_);
    pack_weights<Operand>(weights_, scores_);
    softmax_.correct(values_);
  }

  // The second warpgroup has no rows in a small tile, and only keeps time.
  __device__ __forceinline__ void idle_step() {
    key_ -= kKeys;
    ring(kK).wait_full(turn_);
    await_turn();
    pass_turn();
    release_keys();
    ring(kV).wait_full(turn_ - 1);
    release_values();
    ++turn_;
  }

  // The two warpgroups take turns at issuing their MMAs.
  __device__ __forceinline__ void await_turn() const { NamedBarrier::sync(32 * kConsumerWarps, warp_ / 4); }
  __device__ __forceinline__ void pass_turn() const { NamedBarrier::arrive(32 * kConsumerWarps, 1 - warp_ / 4); }

  // A step multiplies this Q K and the last step's P V. K has landed.
  __device__ __forceinline__ void issue(bool has_values) {
    const int q_offset = shared_.q_ring.index(task_turn_) * sizeof shared_.q[0] + warp_ / 4 * 64 * 128;
    const int k_offset = ring(kK).index(turn_) * sizeof shared_.keys[0];
    const uint64_t q = advance_descriptor(wgmma_descriptor(shared_.q), q_offset);
    const uint64_t k = advance_descriptor(wgmma_descriptor(shared_.keys), k_offset);
    const uint64_t v = values_descriptor();

    await_turn();
    pin_registers(values_);
    pin_registers(weights_);
    cute::warpgroup_arrive();
    multiply_keys(q, k);
    cute::warpgroup_commit_batch();
    if (has_values) {
      multiply_values(v);
    } else {
      cute::warpgroup_wait<0>();  // since await_scores would leave the last group running
    }
    pass_turn();
  }

  __device__ __forceinline__ uint64_t values_descriptor() const {
    const int offset = ring(kV).index(turn_ - 1) * sizeof shared_.values[0];
    return advance_descriptor(wgmma_descriptor(shared_.values, kKeys * 128), offset);
  }

  __device__ __forceinline__ void multiply_values(uint64_t v) {
    ring(kV).wait_full(turn_ - 1);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint32_t* a = weights_ + 4 * i;
#pragma unroll
      for (int dim = 0; dim < kValueDim; dim += kN) {
        wgmma<typename Mma<Operand, kN>::Values>(reinterpret_cast<float (&)[kN / 2]>(values_[dim / 2]),
                                                 i > 0 || accumulates_, a[0], a[1], a[2], a[3],
                                                 advance_descriptor(v, (dim / 64 * kKeys + 16 * i) * 128));
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Each MMA takes 32 bytes of every row. Of a split Q the small terms go first, since e4m3's sums have few bits.
  __device__ __forceinline__ void multiply_keys(uint64_t q, uint64_t k) {
    using Instruction = std::conditional_t<C::kSplitQ, ByteScores<kKeys>, typename Mma<Operand, kKeys>::Scores>;
    constexpr int kCount = kDim / 16;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int of_k = C::kSplitQ ? i % (kCount / 2) : i;
      const int of_q = C::kSplitQ ? 2 * of_k + (i < kCount / 2) : i;
      wgmma<Instruction>(scores_, i > 0, advance_descriptor(q, of_q / 4 * kRows * 128 + of_q % 4 * 32),
                         advance_descriptor(k, of_k / 4 * kKeys * 128 + of_k % 4 * 32));
    }
  }

  __device__ __forceinline__ void await_scores() {
    cute::warpgroup_wait<1>();
    pin_registers(scores_);
  }

  __device__ __forceinline__ void await_values(bool has_values) {
    cute::warpgroup_wait<0>();
    pin_registers(values_);
    pin_registers(weights_);
    if (has_values) release_values();
    ++turn_;
  }

  __device__ __forceinline__ void release_keys() {
    if (threadIdx.x % 32 == 0) ring(kK).empty(turn_).arrive();
    if (threadIdx.x % 32 == 0 && key_ <= first_key_) shared_.q_ring.empty(task_turn_).arrive();
  }

  __device__ __forceinline__ void release_values() {
    if (threadIdx.x % 32 == 0) ring(kV).empty(turn_ - 1).arrive();
  }

  __device__ __forceinline__ void begin_task(const Task& task) {
    softmax_ = {};
    visible_.set(p_, task.tile, 16 * warp_);
    key_ = task.last_stage;
    first_key_ = task.first_key;
    plain_begin_ = max(task.first_key, task.plain_begin + kKeys - 1);
    plain_end_ = task.plain_end;
    if constexpr (C::kQuantized) {
      const float* factors = shared_.q_factors[shared_.q_ring.index(task_turn_)];
      scale_ = ScoreScale(p_, {factors[row(0)], factors[row(1)]});
      __syncwarp();  // before lane 0 frees them
    }
  }

  __device__ __forceinline__ bool needs_row_ends() const { return C::kQuantized || p_.sinks || p_.lse; }

  // Starts the loads that end_softmax needs.
  __device__ __forceinline__ void begin_row_ends(RowEnd (&ends)[2]) const {
    if (!needs_row_ends()) return;
    const RowTile& tile = last_task().tile;
#pragma unroll
    for (int r = 0; r < 2; ++r) ends[r] = RowEnd::of(p_, tile, min(row(r), tile.count - 1));
  }

  // Finds the factors that turn the last task's values into its result, or stores the sums for a merge.
  __device__ __forceinline__ void end_softmax(const RowEnd (&ends)[2], float (&factors)[2]) {
    const Task& task = last_task();
    const RowStats stats[] = {softmax_.total(0), softmax_.total(1)};
    const auto writes = [&](int r) { return row(r) < task.tile.count && threadIdx.x % 4 == 0; };
    if (task.slot != kToOutput) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (writes(r)) p_.partial_stats[task.slot + row(r)] = stats[r];
      }
    } else if (needs_row_ends()) {
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] = ends[r].finish(p_, stats[r], writes(r));
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] = __fdividef(1, stats[r].sum);
    }
  }

  __device__ __forceinline__ void store(const float (&factors)[2]) {
    last_task().slot == kToOutput ? store_result(factors) : store_partial();
  }

  __device__ __forceinline__ void store_partial() {
    const Task& task = last_task();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row(r) >= task.tile.count) continue;
      float* to = p_.partial_values + int64_t{task.slot + row(r)} * p_.value_dim + threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < kValueDim / 8; ++i) {
        const float2 pair = {values_[4 * i + 2 * r], values_[4 * i + 2 * r + 1]};
        if (8 * i < p_.value_dim) *reinterpret_cast<float2*>(to + 8 * i) = pair;
      }
    }
  }

  // The last task's result goes through the warp's own rows of shared.out, so that it is stored in whole lines.
  __device__ __forceinline__ void store_result(const float (&factors)[2]) {
    const unsigned lane = threadIdx.x % 32;
    const uint32_t lane_offset = swizzled<128>(16 * warp_ + lane % 16, lane / 16);
#pragma unroll
    for (int first_slab = 0; first_slab < C::kValueSlabs; first_slab += C::kOutSlabs) {
#pragma unroll
      for (int chunk = 0; chunk < smaller(8 * C::kOutSlabs, kValueDim / 8); chunk += 2) {
        const auto pair = [&, v = values_ + 4 * (8 * first_slab + chunk)](int i) {
          return pack_pair<typename C::T>(v[2 * i] * factors[i % 2], v[2 * i + 1] * factors[i % 2]);
        };
        char* to = shared_.out[chunk / 8] + advance_chunks(lane_offset, chunk % 8);
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), *reinterpret_cast<cute::uint128_t*>(to));
      }
      store_rows(64 * first_slab);
    }
  }

  __device__ __forceinline__ void store_rows(int first_dim) {
    const RowTile& tile = last_task().tile;
    const int lane = threadIdx.x % 32;
    const int count = tile.count;
    const int own_output = tile.output(p_, 16 * warp_ + lane % 16);
    const int dim = first_dim + lane % 8 * 8;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const int row = 16 * warp_ + i + lane / 8;
      const int64_t output = __shfl_sync(kAllLanes, own_output, i + lane / 8);
      auto* to = static_cast<typename C::T*>(p_.out) + output * p_.value_dim + dim;
#pragma unroll
      for (int slab = 0; slab < C::kOutSlabs; ++slab) {
        const uint4 bits = *reinterpret_cast<const uint4*>(shared_.out[slab] + swizzled<128>(row, lane % 8));
        if (row < count && dim + 64 * slab < p_.value_dim) store_streaming(to + 64 * slab, bits);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ Ring<C::kStages>& ring(int which) const { return shared_.stages[which].ring; }
  __device__ __forceinline__ const Task& last_task() const { return shared_.task(task_turn_ - 1); }
  __device__ __forceinline__ int row(int r) const { return 16 * warp_ + threadIdx.x % 32 / 4 + 8 * r; }

  const Job& p_;
  Shared<C>& shared_;
  ScoreScale scale_;
  const int warp_;
  float values_[kValueDim / 2];
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 4];
  bool accumulates_ = false;
  Softmax softmax_;
  VisibleKeys visible_;
  int key_ = 0;                          // the first of this step's stage
  int first_key_ = 0;                    // the task's
  int plain_begin_ = 0, plain_end_ = 0;  // after a key_ in (plain_begin_, plain_end_], the next step is plain
  unsigned task_turn_ = 0, turn_ = 0;
};

}  // namespace fdops::cuda::hopper
