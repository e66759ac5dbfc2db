// The main loop of the Hopper GEMM, for every format: a warpgroup multiplies its slabs of 64 rows, a stage at a time.
//
// A warp holds 16 rows of each slab. sums[4 j + i] of a lane is at row lane / 4 + 8 (i / 2) of those and column
// 8 j + 2 (lane % 4) + i % 2. A gated tile's two slabs have the same rows: one has gate's columns, and one has up's.
#pragma once

#include "backends/cuda/vectors.cuh"
#include "ops/gemm/cuda/tile_sm90.cuh"

namespace fdops::cuda::gemm90 {

// Issues sums (+)= 64 rows * columns over one part of K, as one group.
template <typename C>
__device__ __forceinline__ void multiply_part(float (&sums)[C::kColumns / 2], bool accumulate, uint64_t rows,
                                              uint64_t columns) {
  pin_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < C::kPartBytes / 32; ++i) {
    wgmma<typename C::Mma>(sums, accumulate || i, rows + 2 * i, columns + 2 * i);
  }
  cute::warpgroup_commit_batch();
}

// A stage is free once every warp of every CTA that its loads reach has released it.
__device__ __forceinline__ void release(Barrier& empty, const Place& place) {
  const int lane = threadIdx.x % 32;
  empty.arrive(place.split * place.sharers + lane, lane < place.sharers);
}

// The block scales of a thread's sums, for one slab and one part.
template <typename C>
struct PartScales {
  static constexpr int kWidth = C::kSwapped ? 2 : C::kColumnScales == 1 ? 1 : 4;  // of a load
  static constexpr int kCount = C::kSwapped ? C::kColumns / 4 : round_up(C::kColumnScales, kWidth);
  float rows[2];
  Vector<float, kWidth> columns[kCount / kWidth];

  // `all` is a row of a batch.
  __device__ __forceinline__ void load(const float* all, int first_row, int first_column) {
    const int lane = threadIdx.x % 32;
    rows[0] = all[first_row + lane / 4];
    rows[1] = all[first_row + lane / 4 + 8];
    const float* by_column = all + C::kRows + first_column / C::kScaleSpan;
#pragma unroll
    for (int i = 0; i < kCount / kWidth; ++i) {
      columns[i] = load_vector<kWidth>(by_column + (C::kSwapped ? 8 * i + lane % 4 * 2 : kWidth * i));
    }
  }

  __device__ __forceinline__ float of_sum(int i) const {
    const int column = C::kSwapped ? i / 4 * 2 + i % 2 : 2 * i / C::kScaleSpan;
    return rows[i / 2 % 2] * columns[column / kWidth][column % kWidth];
  }
};

// Where a consumer is in the two rings. It carries on from one tile to the next.
struct Progress {
  Cursor stage, batch;
};

// `rows` and `columns` describe the warpgroup's operands in the first stage, and `first_row` is the warp's in the tile.
// Without promotion, `meanwhile` runs while the last step's wgmmas do.
template <typename C, typename Meanwhile>
__device__ __forceinline__ void multiply_tile(typename C::Sums& sums, const Schedule& s, const Place& place,
                                              uint64_t rows, uint64_t columns, int first_row,
                                              typename C::Shared& shared, Progress& progress, Meanwhile meanwhile) {
  constexpr int kParts = kGemmStepK / C::kPartBytes;
  constexpr int kStepsPerBatch = kGemmBatchParts / kParts;
  Cursor& cursor = progress.stage;
  Cursor& batch = progress.batch;

  // What the next step needs is worked out while the tensor cores are busy with this one.
  uint64_t stage_rows, stage_columns;
  bool landed;
  const auto look_ahead = [&] {
    stage_rows = advance_descriptor(rows, cursor.stage * C::kStageBytes);
    stage_columns = advance_descriptor(columns, cursor.stage * C::kStageBytes);
    landed = shared.full[cursor.stage].test_wait(cursor.phase);
  };
  look_ahead();
  // Without promotion the first wgmma starts the sums. Zeroing a small tile's would make ptxas serialise the wgmmas.
  if constexpr (C::kPromotes) {
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; ++slab) {
#pragma unroll
      for (float& sum : sums[slab]) sum = 0;
    }
  }
  int previous_stage = 0;
  const auto multiply_step = [&](int step, const float* step_scales) {
    const int stage = cursor.stage;
    if (!landed) shared.full[stage].wait(cursor.phase);
#pragma unroll
    for (int turn = 0; turn < kParts * C::kSlabs; ++turn) {
      const int part = turn / C::kSlabs;
      const int slab = turn % C::kSlabs;
      const bool ends_stage = turn == kParts * C::kSlabs - 1;
      const int slab_row = C::kGated ? 0 : 64 * slab;
      const int slab_column = C::kGated ? C::kColumns * slab : 0;
      const int k = part * C::kPartBytes;
      PartScales<C> scales;
      if constexpr (C::kBlockScales) {
        scales.load(step_scales + part * C::kScalePitch, first_row + slab_row, slab_column);
      }
      float partial[C::kColumns / 2];
      // Descriptors count 16 bytes.
      multiply_part<C>(C::kPromotes ? partial : sums[slab], !C::kPromotes && step > 0,
                       stage_rows + (slab_row * kGemmStepK + k) / 16,
                       stage_columns + (slab_column * kGemmStepK + k) / 16);
      if (ends_stage) {
        cursor.advance(s.stages);
        look_ahead();
      }
      if constexpr (C::kPromotes) {
        // While this warpgroup adds, the tensor cores work for the other.
        cute::warpgroup_wait<0>();
        pin_registers(partial);
        if (ends_stage) release(shared.empty[stage], place);
#pragma unroll
        for (int i = 0; i < C::kColumns / 2; ++i) {
          sums[slab][i] =
              C::kBlockScales ? fmaf(partial[i], scales.of_sum(i), sums[slab][i]) : sums[slab][i] + partial[i];
        }
      }
    }
    // Without promotion one step stays in flight, so it is the stage before that is free.
    if constexpr (!C::kPromotes) {
      cute::warpgroup_wait<C::kSlabs>();
      if (step > 0) release(shared.empty[previous_stage], place);
      previous_stage = stage;
    }
  };

  // A lone warpgroup has no other to keep the tensor cores busy, so it adds one step's sums while the next runs. ptxas
  // would serialise the wgmmas if one were still in flight at the end of the loop's body.
  const auto multiply_two_steps = [&] {
    float partials[2][C::kColumns / 2];
    int stages[2];
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      stages[turn] = cursor.stage;
      if (!landed) shared.full[cursor.stage].wait(cursor.phase);
      multiply_part<C>(partials[turn], false, stage_rows, stage_columns);
      cursor.advance(s.stages);
      look_ahead();
    }
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      turn == 0 ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
      pin_registers(partials[turn]);
      release(shared.empty[stages[turn]], place);
#pragma unroll
      for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] += partials[turn][i];
    }
  };

  // The tensor cores wait for every instruction between two steps, so a batch is unrolled.
  if constexpr (C::kBlockScales) {
#pragma unroll 1
    for (int left = place.steps; left > 0; left -= kStepsPerBatch) {
      shared.scales_full[batch.stage].wait(batch.phase);
      const int steps = min(left, kStepsPerBatch);
#pragma unroll
      for (int step = 0; step < kStepsPerBatch; ++step) {
        multiply_step(step, shared.scales[batch.stage][step * kParts]);
        if (step + 1 == steps) break;
      }
      shared.scales_empty[batch.stage].arrive();
      batch.advance(kGemmScaleBatches);
    }
  } else {
    int step = 0;
    if constexpr (C::kPairsSteps) {
#pragma unroll 1
      for (; step + 1 < place.steps; step += 2) multiply_two_steps();
    }
#pragma unroll 1
    for (; step < place.steps; ++step) multiply_step(step, nullptr);
  }
  if constexpr (!C::kPromotes) {
    meanwhile();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& slab : sums) pin_registers(slab);
    release(shared.empty[previous_stage], place);
  }
}

}  // namespace fdops::cuda::gemm90
