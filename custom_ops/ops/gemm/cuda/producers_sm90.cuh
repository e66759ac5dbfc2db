// The warps of the Hopper GEMM that read global memory: one for each operand, and two for the scales and the bias.
#pragma once

#include "ops/gemm/cuda/tile_sm90.cuh"

namespace fdops::cuda::gemm90 {

constexpr int kFactorLoaders = 64;

// The previous kernel may still be writing the weights. L2 is coherent, so a prefetch is safe where a load is not.
// It stops once that kernel has ended, since the loads can then begin.
__device__ __forceinline__ void prefetch_weights(const Arguments& args, const Place& place, const Tile& tile,
                                                 Barrier& previous_ended) {
  if (tile.m > place.m * args.schedule.tiles.m.tile) return;  // the first tokens' CTAs do it for all
  const GemmPrefetch& prefetch = args.schedule.prefetch;
  const int row = tile.n + place.m * args.feeds[0].slice_rows;
  uint32_t due = clock();
  int pairs = 0;
#pragma unroll 1
  for (int first = 0; first < prefetch.stride; first += 2) {
#pragma unroll 1
    for (int step = first; step < place.steps; step += prefetch.stride, due += prefetch.cycles, ++pairs) {
      if (pairs == prefetch.pairs) return;
      do {
        if (previous_ended.test_wait(0)) return;
      } while (int(due - uint32_t(clock())) > 0);
      asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(args.operands),
                   "r"((place.first_step + step) * kGemmStepK), "r"(row), "l"(args.feeds[0].cache_hint));
    }
  }
}

// A release that reaches a CTA after it has ended is a fault, and no cluster barrier waits for one on its way.
template <typename C>
__device__ __forceinline__ void await_last_releases(const Schedule& s, typename C::Shared& shared, Cursor cursor) {
#pragma unroll 1
  for (int i = 0; i < s.stages; ++i, cursor.advance(s.stages)) shared.empty[cursor.stage].wait(cursor.phase ^ 1);
}

// One thread's job. With few tokens its loop sets the pace, so it holds nothing that can be worked out before.
template <typename C>
__device__ __forceinline__ void load_operand(const Arguments& args, const Place& place, const Tile& first_tile,
                                             int units, bool is_x, uint8_t* stages, typename C::Shared& shared) {
  const Schedule& s = args.schedule;
  const Feed feed = args.feeds[is_x];
  const CUtensorMap* map = &args.operands[is_x];
  const int slice_row = (is_x ? place.n : place.m) * feed.slice_rows;
  const uint16_t mask = 1 << blockIdx.y | 1 << (blockIdx.y ^ (is_x ? 1 << s.tiles.m.shift : 1));
  uint8_t* const slice = stages + feed.offset + slice_row * kGemmStepK;
  const int n = args.problem.n;
  const int first_k = place.first_step * kGemmStepK;
  const int end_k = first_k + place.steps * kGemmStepK;

  // The weights' thread has waited already, unless they were ready early.
  if (is_x) wait_for_previous_kernel();
  if (is_x && !C::kGrouped) shared.previous_ended.arrive();
  Cursor cursor;
  for_each_tile<C>(s, place, first_tile, units, [&](const Tile& tile, bool is_last) {
    const int row = (is_x ? tile.m : tile.group * C::kHalves * n + tile.n) + slice_row;
    // Timed so that the next kernel's prefetch keeps memory busy while this one drains.
    const int release_k = is_last ? end_k - (s.early_steps + 1) * kGemmStepK : end_k;
#pragma unroll 1
    for (int k = first_k; k < end_k; k += kGemmStepK, cursor.advance(s.stages)) {
      uint8_t* to = slice + cursor.stage * C::kStageBytes;
      auto* full = reinterpret_cast<uint64_t*>(&shared.full[cursor.stage]);
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
      Barrier::arrive_and_expect_tx(full, feed.bytes);
      if (feed.slice_rows) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, full, mask, feed.cache_hint, to, k, row);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map, full, feed.cache_hint, to, k, row);
        if (C::kGated && !is_x) {
          cute::SM90_TMA_LOAD_2D::copy(map, full, feed.cache_hint, to + C::kColumns * kGemmStepK, k, row + n);
        }
      }
      if (k >= release_k) let_next_kernel_start();
    }
  });
  if (is_x) await_last_releases<C>(s, shared, cursor);
}

// One warp's job, where the rows of x lie apart, which TMA cannot take. Each group of eight lanes copies every fourth
// row. The barrier hears of the copies only once they are in shared memory, so wgmma needs no fence to see them.
template <typename C>
__device__ __forceinline__ void gather_x(const Arguments& args, const Place& place, const Tile& first_tile, int units,
                                         uint8_t* stages, typename C::Shared& shared) {
  const Schedule& s = args.schedule;
  const int group = threadIdx.x % 32 / 8;
  const int chunk = threadIdx.x % 8;
  const uint32_t row_bytes = args.problem.x.row_stride;
  const uint32_t first_stage = shared_address(stages + args.feeds[1].offset) + swizzled<128>(group, chunk);

  wait_for_previous_kernel();
  Cursor cursor;
  for_each_tile<C>(s, place, first_tile, units, [&](const Tile& tile, bool) {
    const int rows_left = tile.end_m - tile.m - group;
    uint32_t sources[ceil_div(C::kTokens, 32)];  // in bytes; a lane keeps every eighth of its group's
#pragma unroll
    for (int row = 0; row < C::kTokens; row += 32) {
      sources[row / 32] = row + 4 * chunk < rows_left ? s.x_rows[tile.m + group + row + 4 * chunk] * row_bytes : 0;
    }

#pragma unroll 1
    for (int step = place.first_step; step < place.first_step + place.steps; ++step, cursor.advance(s.stages)) {
      const uint32_t k = step * kGemmStepK + 16 * chunk;
      const uint8_t* from = args.problem.x.data + (k < row_bytes ? k : 0);
      uint32_t to[2];  // of rows 0 and 4
      to[0] = first_stage + cursor.stage * C::kStageBytes;
      to[1] = (to[0] ^ 4 * 16) + 4 * 128;
      // Else each copy would work these out again.
      asm volatile("" : "+l"(from), "+r"(to[0]), "+r"(to[1]));
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
#pragma unroll
      for (int row = 0; row < C::kTokens; row += 4) {
        const uint32_t source = __shfl_sync(kAllLanes, sources[row / 32], row % 32 / 4, 8);
        if (row < rows_left) copy_async<16>(to[row / 4 % 2] + row / 8 * 1024, from + source, k < row_bytes);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.full[cursor.stage]));
    }
  });
  await_last_releases<C>(s, shared, cursor);
}

// Starts to copy every kStride-th token's scale at k, from `first` on. There are many, and each instruction spent on
// them is taken from a warp that promotes. What the places of rows past the end hold reaches no output.
template <int kTokens, int kStride>
__device__ __forceinline__ void copy_x_scales(const BlockScales& scales, float* to, const Tile& tile, int first,
                                              int k) {
  const int column = k >> scales.column_shift;
  const int rows_left = tile.end_m - tile.m - first;
  const float* from = scales.x + int64_t{tile.m + first} * scales.columns + min(column, scales.columns - 1);
  uint32_t address = shared_address(to + first);
  compute_now(address);
#pragma unroll
  for (int row = 0; row < kTokens; row += kStride, from += kStride * scales.columns) {
    asm volatile("" : "+l"(from));
    if (row < rows_left) copy_async<4>(address + 4 * row, from, column < scales.columns);
  }
}

// Starts to copy a tile's block scales, a batch at a time. Neighbouring threads read along a row of scales, and the
// batch receives them transposed, so callers need not transpose or pad them as TMA would have it.
template <typename C>
__device__ __forceinline__ void load_block_scales(const Arguments& args, const Place& place, const Tile& tile,
                                                  typename C::Shared& shared, Cursor& cursor) {
  constexpr int kStride = kFactorLoaders / kGemmBatchParts;
  const BlockScales& scales = args.block_scales;
  const int part = threadIdx.x % kGemmBatchParts;
  const int first = threadIdx.x % kFactorLoaders / kGemmBatchParts;
  const int end_k = (place.first_step + place.steps) * kGemmStepK;
  for (int batch_k = place.first_step * kGemmStepK; batch_k < end_k; batch_k += kGemmBatchParts * C::kPartBytes) {
    float* to = shared.scales[cursor.stage][part];
    const int k = batch_k + part * C::kPartBytes;
    shared.scales_empty[cursor.stage].wait(cursor.phase ^ 1);
    copy_x_scales<C::kTokens, kStride>(scales, to + (C::kSwapped ? C::kRows : 0), tile, first, k);
    constexpr int kWeightScales = C::kSwapped ? C::kRows : C::kColumnScales;
#pragma unroll 4
    for (int i = first; i < C::kHalves * kWeightScales; i += kStride) {
      const int row = C::kGated ? i * int(args.problem.n) : i * C::kScaleSpan;
      scales.copy(to + (C::kSwapped ? 0 : C::kRows) + i, scales.of_weight(tile, row), k);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.scales_full[cursor.stage]));
    cursor.advance(kGemmScaleBatches);
  }
}

// Hands the epilogue its tile and that tile's factors.
template <typename C>
__device__ __forceinline__ void load_factors(const Arguments& args, const Tile& tile, typename C::Shared& shared,
                                             uint32_t phase) {
  constexpr int kEach = ceil_div(std::max(C::kRows, C::kColumns), kFactorLoaders);
  const GemmProblem& problem = args.problem;
  const int tile_m = args.schedule.tiles.m.tile;
  const int tile_n = args.schedule.tiles.n.tile;
  const Factors factors(shared.factors, tile_m, tile_n);
  const int first = threadIdx.x % kFactorLoaders;

  // All loads come first, since a short tile cannot hide one trip to memory after another.
  float x_scales[kEach], weight_scales[kEach];
  uint32_t biases[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at = first + i * kFactorLoaders;
    const int n = min(tile.n + at, int(problem.n) - 1);
    x_scales[i] = C::kRowScales ? problem.x_scale[min(tile.m + at, tile.end_m - 1)] : 1;
    weight_scales[i] = C::kRowScales ? problem.weight_scale[tile.group * int(problem.n) + n] : 1;
    biases[i] = load_bias_bits(problem, n);
  }
  shared.factors_empty.wait(phase);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at = first + i * kFactorLoaders;
    if (at < tile_m) factors.x_scale[at] = x_scales[i];
    if (at < tile_n) {
      factors.weight_scale[at] = weight_scales[i];
      factors.bias[at] = bias_value(problem, biases[i]);
    }
  }
  if (first == 0) shared.tile = tile;
  shared.factors_full.arrive();
}

template <typename C>
__device__ __forceinline__ void load_scales_and_bias(const Arguments& args, const Place& place, const Tile& first_tile,
                                                     int units, typename C::Shared& shared) {
  Cursor batch;
  uint32_t phase = 1;
  wait_for_previous_kernel();
  for_each_tile<C>(args.schedule, place, first_tile, units, [&](const Tile& tile, bool) {
    if constexpr (C::kBlockScales) load_block_scales<C>(args, place, tile, shared, batch);
    load_factors<C>(args, tile, shared, phase);
    phase ^= 1;
  });
  // A thread's copies must land before it ends.
  if constexpr (C::kBlockScales) {
    commit_copies();
    wait_for_copies<0>();
  }
}

}  // namespace fdops::cuda::gemm90
