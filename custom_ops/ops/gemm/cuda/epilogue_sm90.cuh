// The epilogue of the Hopper GEMM: it scales and rounds a tile's sums, and stages them in shared memory, from where
// they leave while the CTA starts on its next tile. main_loop_sm90.cuh says which sums a lane holds.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "ops/gemm/cuda/tile_sm90.cuh"

namespace fdops::cuda::gemm90 {

constexpr int kFirstStagingBarrier = 2;  // of the named ones; kernel_sm90.cuh uses those before

// The width of an output box is also the span of its swizzle.
constexpr int output_box_width(int width) { return width % 64 == 0 ? 64 : width % 32 == 0 ? 32 : 16; }
constexpr int kSwappedBoxWidth = 64;  // a warpgroup's rows

// A part of a tile in the output's order, [token, weight row], as boxes for TMA.
template <int kTokenCount, int kOutputs>
struct Staging {
  static constexpr int kTokens = kTokenCount;
  static constexpr int kWidth = kOutputs;
  static constexpr int kBoxWidth = output_box_width(kWidth);
  static constexpr int kBoxBytes = kTokens * kBoxWidth * 2;

  // The eight outputs from (token, box_n + n) on, where box_n + n is a multiple of 8 and n stays within box_n's box.
  __device__ __forceinline__ uint8_t* at(int token, int box_n, int n) const {
    const int offset = (token * kBoxWidth + box_n % kBoxWidth + n) * 2;
    return memory + box_n / kBoxWidth * kBoxBytes + (offset ^ (offset >> 7 & (kBoxWidth / 8 - 1)) << 4);
  }

  uint8_t* memory;
};

// 16 columns of a warp's 16 rows, in the output's type. They are four matrices of 8x8, and a lane has two neighbouring
// columns of each.
struct Patch {
  uint32_t pairs[4];
};

// Scales and rounds a warp's 16 rows of a slab. Without kHasFactors, nothing is read from `factors`.
template <bool kFloat16, bool kHasFactors, bool kSwapped>
class Rounding {
 public:
  __device__ __forceinline__ Rounding(const Factors& factors, int first_row) : factors_(factors) {
    if (!kHasFactors) return;
    const int row = first_row + threadIdx.x % 32 / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_scales_[r] = (kSwapped ? factors.weight_scale : factors.x_scale)[row + 8 * r];
      if (kSwapped) row_biases_[r] = factors.bias[row + 8 * r];
    }
  }

  template <int kSums>
  __device__ __forceinline__ Patch patch(const float (&sums)[kSums], int first_column) const {
    Patch patch{};  // columns past the tile's last are staged, but not stored
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = first_column + i / 2 * 8;
      if (column < 2 * kSums) patch.pairs[i] = pair(sums + column / 2 + i % 2 * 2, i % 2, column + threadIdx.x % 4 * 2);
    }
    return patch;
  }

 private:
  __device__ __forceinline__ uint32_t pair(const float* sum, int r, int column) const {
    if constexpr (!kHasFactors) {
      return round_pair(kFloat16, sum[0], sum[1]);
    } else if constexpr (kSwapped) {
      const float2 scale = *reinterpret_cast<const float2*>(factors_.x_scale + column);
      return round_pair(kFloat16, scale_and_add(sum[0], scale.x, row_scales_[r], row_biases_[r]),
                        scale_and_add(sum[1], scale.y, row_scales_[r], row_biases_[r]));
    } else {
      const float2 scale = *reinterpret_cast<const float2*>(factors_.weight_scale + column);
      const float2 bias = *reinterpret_cast<const float2*>(factors_.bias + column);
      return round_pair(kFloat16, scale_and_add(sum[0], row_scales_[r], scale.x, bias.x),
                        scale_and_add(sum[1], row_scales_[r], scale.y, bias.y));
    }
  }

  const Factors factors_;
  float row_scales_[2], row_biases_[2];
};

// A swapped tile's rows are outputs, and those of this warp begin at `first_n` in the staging area.
template <bool kSwapped, typename S>
__device__ __forceinline__ void stage(const S& staging, const Patch& patch, int first_column, int first_n = 0) {
  const int lane = threadIdx.x % 32;
  const auto& [a, b, c, d] = patch.pairs;
  if constexpr (kSwapped) {
    uint8_t* to = staging.at(lane / 16 * 8 + lane % 8, 0, first_n + (lane & 8)) + first_column * S::kBoxWidth * 2;
    cute::SM90_U16x8_STSM_T::copy(a, b, c, d, *reinterpret_cast<cute::uint128_t*>(to));
  } else {
    uint8_t* to = staging.at(lane % 16, first_column, lane / 16 * 8);
    cute::SM90_U32x4_STSM_N::copy(a, b, c, d, *reinterpret_cast<cute::uint128_t*>(to));
  }
}

template <typename S>
__device__ __forceinline__ void store_by_tma(const Arguments& args, const S& staging, int m, int n) {
  if (!cute::elect_one_sync()) return;
#pragma unroll
  for (int first = 0; first < S::kWidth; first += S::kBoxWidth) {
    cute::SM90_TMA_STORE_2D::copy(&args.out, staging.at(0, first, 0), n + first, m);
  }
  cute::tma_store_arrive();
}

// For a grouped GEMM, since TMA would run on into the next group's rows.
template <typename S>
__device__ __forceinline__ void store_by_lanes(const Arguments& args, const S& staging, int m, int end_m, int n) {
  constexpr int kLanesPerToken = S::kBoxWidth / 8;
  constexpr int kTokensAtOnce = 32 / kLanesPerToken;
  const int lane_token = threadIdx.x % 32 / kLanesPerToken;
  const int lane_n = threadIdx.x % kLanesPerToken * 8;
  __syncwarp();
#pragma unroll
  for (int first = 0; first < S::kWidth; first += S::kBoxWidth) {
    const int column = n + first + lane_n;
    const int tokens = column < args.problem.n ? end_m - m : 0;
    auto* to = static_cast<uint16_t*>(args.problem.out) + args.grouped_out.index(m + lane_token, column);
#pragma unroll
    for (int token = 0; token < S::kTokens; token += kTokensAtOnce, to += kTokensAtOnce * args.grouped_out.pitch) {
      const uint4 eight = *reinterpret_cast<const uint4*>(staging.at(token + lane_token, first, lane_n));
      if (token + lane_token < tokens) *reinterpret_cast<uint4*>(to) = eight;
    }
  }
}

// A warp has a staging area of its own, so that it waits for no other. But in a swapped tile its rows would be too
// short for TMA, so there a warpgroup shares one.
template <typename C, bool kFloat16, bool kHasFactors, bool kSwapped>
__device__ __forceinline__ void stage_and_store(const Arguments& args, const typename C::Sums& sums,
                                                typename C::Shared& shared, uint8_t* memory, int warp, int warp_row) {
  constexpr int kWarps = kSwapped && !C::kGrouped ? kSwappedBoxWidth / 16 : 1;  // that share a staging area
  // A load of factors waits for the stores before it. So where there are registers for it, all is rounded first.
  constexpr bool kRoundsFirst = kHasFactors && !C::kAlternates && (C::kCtasPerSm == 1 || C::kConsumers == 128);
  constexpr int kPatches = ceil_div(C::kColumns, 16);
  const int rank = warp % kWarps;
  const Staging<kSwapped ? C::kColumns : 16, kSwapped ? 16 * kWarps : C::kColumns> staging{
      memory + args.schedule.staging_offset + (warp - rank) * kPatches * 16 * 16 * 2};
  const auto sync = [&] {
    kWarps == 1 ? __syncwarp() : cutlass::arch::NamedBarrier::sync(128, kFirstStagingBarrier + warp / 4);
  };
  const Factors factors(shared.factors, kSwapped ? C::kColumns : C::kRows, kSwapped ? C::kRows : C::kColumns);
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; ++slab) {
    const int first_row = warp_row + 64 * slab;
    const Rounding<kFloat16, kHasFactors, kSwapped> rounding(factors, first_row);
    Patch patches[kPatches];
    if constexpr (kRoundsFirst) {
#pragma unroll
      for (int i = 0; i < kPatches; ++i) patches[i] = rounding.patch(sums[slab], 16 * i);
    }

    // The last store must have read the staging area.
    if constexpr (!C::kGrouped) cute::tma_store_wait<0>();
    sync();
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      stage<kSwapped>(staging, kRoundsFirst ? patches[i] : rounding.patch(sums[slab], 16 * i), 16 * i, 16 * rank);
    }

    const int m = shared.tile.m + (kSwapped ? 0 : first_row);
    const int n = shared.tile.n + (kSwapped ? first_row : 0);
    if constexpr (C::kGrouped) {
      store_by_lanes(args, staging, m, shared.tile.end_m, n);
    } else {
      cute::tma_store_fence();
      sync();
      if (rank == 0) store_by_tma(args, staging, m, n);
    }
  }
}

template <typename C>
__device__ __forceinline__ void store_either_way(const Arguments& args, const typename C::Sums& sums,
                                                 typename C::Shared& shared, uint8_t* memory, int warp, int warp_row) {
  const auto store = [&](auto to_float16, auto has_factors) {
    constexpr bool kFloat16 = decltype(to_float16)::value, kHasFactors = decltype(has_factors)::value;
    if (C::kStagesSwapped && C::is_swapped(args.schedule)) {
      stage_and_store<C, kFloat16, kHasFactors, true>(args, sums, shared, memory, warp, warp_row);
    } else if constexpr (C::kStagesPlain) {
      stage_and_store<C, kFloat16, kHasFactors, false>(args, sums, shared, memory, warp, warp_row);
    }
  };
  constexpr std::true_type kYes;
  constexpr std::false_type kNo;
  const bool to_float16 = args.problem.out_dtype == FDOPS_FLOAT16;
  if (C::kRowScales || (!C::kGrouped && args.problem.bias)) {
    to_float16 ? store(kYes, kYes) : store(kNo, kYes);
  } else {
    to_float16 ? store(kYes, kNo) : store(kNo, kNo);
  }
}

}  // namespace fdops::cuda::gemm90
