// The GEMM for Hopper: out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n], where FP8 operands count times their scales.
//
// A CTA computes the tiles that ops/gemm/tiles.h gives it. Two warps stream the operands through a ring of
// stages, two fetch scales and bias, and one to three warpgroups multiply. wgmma's own FP8 sums keep only about 14
// bits, so unless the caller asks for fast_accum each 128 of K starts from zero and is added to float32 registers. That
// is also where block scales multiply in. Scales of whole rows wait for the epilogue.
//
// With many tokens, CTAs are persistent and pairs of them share an operand by multicast. With few, the weights become
// wgmma's rows, and a cluster splits K so that every SM helps to read them.
#pragma once

#include <array>

#include "ops/gemm/cuda/gated_sm90.cuh"
#include "ops/gemm/cuda/main_loop_sm90.cuh"
#include "ops/gemm/cuda/producers_sm90.cuh"
#include "ops/gemm/cuda/splits_sm90.cuh"

namespace fdops::cuda::gemm90 {

template <typename C>
__device__ __forceinline__ void consume(const Arguments& args, const Place& place, int units, uint8_t* memory,
                                        typename C::Shared& shared, int warp) {
  const Schedule& s = args.schedule;
  const int warpgroup_row = warp / 4 * C::kRows / (C::kConsumers / 128);
  const int warp_row = warpgroup_row + warp % 4 * 16;
  const uint64_t rows = wgmma_descriptor(memory + warpgroup_row * kGemmStepK);
  const uint64_t columns = wgmma_descriptor(memory + C::kRows * kGemmStepK);
  Progress progress;
  uint32_t phase = 0;
  for (int unit = blockIdx.x;; phase ^= 1) {
    typename C::Sums sums;
    multiply_tile<C>(sums, s, place, rows, columns, warp_row, shared, progress, [] {});
    shared.factors_full.wait(phase);

    // After a CTA's only tile, the stages are free once all warpgroups have left them.
    if (s.staging_offset == 0) cutlass::arch::NamedBarrier::sync(C::kConsumers, 0);
    if constexpr (C::kSplits) {
      if (!(C::kStagesPlain || C::kStagesSwapped) || !s.staged) {
        add_up_and_store<C>(args, place, sums, shared, memory, warp_row);
        break;
      }
    }
    if constexpr (C::kStagesSplits) {
      if (s.splits == 2 && !add_other_split<C>(sums, place, memory, warp)) break;
    }
    if constexpr (C::kGated) {
      gate_and_store<C>(args, sums, shared.tile, memory, warp, warp_row);
    } else {
      store_either_way<C>(args, sums, shared, memory, warp, warp_row);
    }
    unit += gridDim.x;
    if (unit >= units) break;
    shared.factors_empty.arrive();
  }

  // Shared memory must outlast TMA's reads of it, and the other CTAs'.
  __syncwarp();
  if (s.splits > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  cute::tma_store_wait<0>();
}

// The first warpgroup takes the CTA's even tiles, and the second the odd ones. A barrier's phase has one bit, so
// neither may look at a stage or at the factors before the other has seen its own.
template <typename C>
__device__ __forceinline__ void consume_in_turns(const Arguments& args, const Place& place, int units, uint8_t* memory,
                                                 typename C::Shared& shared, int warp) {
  using cutlass::arch::NamedBarrier;
  const Schedule& s = args.schedule;
  const int warpgroup = warp / 4;
  const int warp_row = warp % 4 * 16;
  const uint64_t rows = wgmma_descriptor(memory);
  const uint64_t columns = wgmma_descriptor(memory + C::kRows * kGemmStepK);
  Progress progress;
  for (int unit = blockIdx.x + warpgroup * gridDim.x; unit < units; unit += 2 * gridDim.x) {
    if (unit != blockIdx.x) {
#pragma unroll 1
      for (int step = 0; step < place.steps; ++step) progress.stage.advance(s.stages);
      NamedBarrier::sync(C::kConsumers, warpgroup);
    }
    typename C::Sums sums;
    multiply_tile<C>(sums, s, place, rows, columns, warp_row, shared, progress, [&] {
      shared.factors_full.wait(warpgroup);
      if (unit + gridDim.x < units) NamedBarrier::arrive(C::kConsumers, 1 - warpgroup);
    });
    store_either_way<C>(args, sums, shared, memory, warp, warp_row);
    shared.factors_empty.arrive();
  }
  __syncwarp();
  cute::tma_store_wait<0>();
}

// This is on the critical path, so warps share it. Barriers initialised by several lanes would take turns.
template <typename C>
__device__ __forceinline__ void set_up(const Arguments& args, const Place& place, typename C::Shared& shared,
                                       int warp) {
  if (warp == 0 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) shared.full[i].init(C::kGrouped && args.schedule.x_rows ? 1 + 32 : 2);
    shared.factors_full.init(kFactorLoaders);
  } else if (warp == 1 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) shared.empty[i].init(C::kTileThreads / 32 * place.sharers);
    shared.factors_empty.init(C::kTileThreads);
  } else if (warp == 2 && cute::elect_one_sync()) {
    if constexpr (!C::kGrouped) shared.previous_ended.init(1);
    cute::prefetch_tma_descriptor(&args.operands[0]);
    cute::prefetch_tma_descriptor(&args.operands[1]);
  } else if (C::kBlockScales && warp == 3 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < kGemmScaleBatches; ++i) {
      shared.scales_full[i].init(kFactorLoaders);
      shared.scales_empty[i].init(C::kConsumers);
    }
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (place.sharers > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm) gemm_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Schedule& s = args.schedule;
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory + s.control_offset);
  const int warp = uniform(threadIdx.x / 32);
  const int producer = warp - C::kConsumers / 32;
  const Place place(s);

  // Find the first tile. A grouped GEMM's grid is sized for the most tiles there can be, so a cluster may have none.
  Tile tile;
  int units;
  if constexpr (!C::kGrouped) {
    tile = s.tiles.tile(false, blockIdx.x, place.m, place.n);
    units = s.tiles.units(false);
  }
  set_up<C>(args, place, shared, warp);
  if constexpr (C::kGrouped) {
    if (!s.ready_early) wait_for_previous_kernel();
    tile = s.tiles.tile(true, blockIdx.x, place.m, place.n);
    units = uniform(s.tiles.units(true));
    if (blockIdx.x >= units) return wait_for_previous_kernel();
  }

  // Consumers write only what they made of the producers' loads, so the producers' waits order them too.
  // They must not diverge before their loop: its descriptors would leave the uniform registers, which costs up to 15%.
  if (producer < 0) {
    if constexpr (C::kRegisters > 0) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
    if constexpr (C::kAlternates) {
      consume_in_turns<C>(args, place, units, memory, shared, warp);
    } else {
      consume<C>(args, place, units, memory, shared, warp);
    }
  } else {
    if constexpr (C::kRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (producer >= 2) {
      if (!C::kGrouped && s.staged) cute::prefetch_tma_descriptor(&args.out);
      load_scales_and_bias<C>(args, place, tile, units, shared);
    } else if (C::kGrouped && producer == 1 && s.x_rows) {
      gather_x<C>(args, place, tile, units, memory, shared);
    } else if (cute::elect_one_sync()) {
      if (!C::kGrouped && producer == 0) {
        prefetch_weights(args, place, tile, shared.previous_ended);
        wait_for_previous_kernel();
      }
      load_operand<C>(args, place, tile, units, producer == 1, memory, shared);
    }
  }
}

using Kernel = void (*)(Arguments);

// A format's kernels are numbered by tile, then by a bit each for gated, swapped, grouped and alternating.
template <GemmFormat kFormat, int kNumber>
Kernel numbered_kernel() {
  constexpr int kTile = kNumber / 16;
  constexpr auto has = [](int bit) { return (kNumber & bit) != 0; };
  constexpr GemmKernel kKernel{kFormat, kGemmTiles[kTile], has(4), has(2), has(1), has(8)};
  if constexpr (kKernel.exists()) {
    constexpr bool kSwapped = kKernel.swapped && kKernel.is_compiled_for_orientation();
    return gemm_kernel<Config<kFormat, kTile, kSwapped, kKernel.grouped, kKernel.alternates, kKernel.gated>>;
  } else {
    return nullptr;
  }
}

template <GemmFormat kFormat, int... kNumbers>
Kernel numbered_kernel(int number, std::integer_sequence<int, kNumbers...>) {
  static const std::array kKernels = {numbered_kernel<kFormat, kNumbers>()...};
  return kKernels[number];
}

// Using this compiles all the kernels of a format, so the formats are spread over files that compile in parallel.
template <GemmFormat kFormat>
Kernel find_kernel(const GemmKernel& kernel) {
  const int tile = std::find(std::begin(kGemmTiles), std::end(kGemmTiles), kernel.tile) - std::begin(kGemmTiles);
  const int bits = 8 * kernel.gated + 4 * kernel.swapped + 2 * kernel.grouped + kernel.alternates;
  return numbered_kernel<kFormat>(16 * tile + bits, std::make_integer_sequence<int, 16 * std::size(kGemmTiles)>());
}

Kernel find_block_scaled_kernel(const GemmKernel& kernel);
Kernel find_16_bit_kernel(const GemmKernel& kernel);

}  // namespace fdops::cuda::gemm90
