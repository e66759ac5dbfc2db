// The two ways in which the Hopper GEMM turns a tile's sums into output.
//
// A persistent CTA stages each warp's results in shared memory, from where they leave while it starts on the next tile.
// Any other CTA writes its sums there, and the CTAs that split a tile's K add them up. main_loop_sm90.cuh says which
// sums a lane holds.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "ops/gemm/cuda/tile_sm90.cuh"

namespace fdops::cuda::gemm90 {

// The width of an output box is also the span of its swizzle.
constexpr int output_box_columns(int columns) { return columns % 64 == 0 ? 64 : columns % 32 == 0 ? 32 : 16; }

// A warp's 16 rows of a tile in the output's order, [token, weight row], as boxes for TMA.
template <bool kSwapped, int kColumns>
struct Staging {
  static constexpr int kTokens = kSwapped ? kColumns : 16;
  static constexpr int kWidth = kSwapped ? 16 : kColumns;
  static constexpr int kBoxWidth = output_box_columns(kWidth);
  static constexpr int kBoxBytes = kTokens * kBoxWidth * 2;

  // The eight outputs from (token, box_n + n) on, where box_n + n is a multiple of 8 and n stays within box_n's box.
  __device__ __forceinline__ uint8_t* at(int token, int box_n, int n) const {
    const int offset = (token * kBoxWidth + box_n % kBoxWidth + n) * 2;
    return memory + box_n / kBoxWidth * kBoxBytes + (offset ^ (offset >> 7 & (kBoxWidth / 8 - 1)) << 4);
  }

  uint8_t* memory;
};

// Without kHasFactors, nothing is read from `factors`.
template <bool kFloat16, bool kHasFactors, bool kSwapped, int kColumns>
__device__ __forceinline__ void round_into(const Staging<kSwapped, kColumns>& staging,
                                           const float (&sums)[kColumns / 2], const Factors& factors, int first_row) {
  const int lane = threadIdx.x % 32;
  const int row = first_row + lane / 4;
  const float* by_row = kSwapped ? factors.weight_scale : factors.x_scale;
  const float* by_column = kSwapped ? factors.x_scale : factors.weight_scale;
  constexpr bool kBiasByRow = kHasFactors && kSwapped;
  const float row_scales[] = {kHasFactors ? by_row[row] : 1, kHasFactors ? by_row[row + 8] : 1};
  const float row_biases[] = {kBiasByRow ? factors.bias[row] : 0, kBiasByRow ? factors.bias[row + 8] : 0};
#pragma unroll
  for (int first = 0; first < kColumns; first += 16) {
    // Four matrices of 8x8. A lane has two neighbouring columns of each.
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = first + i / 2 * 8 + lane % 4 * 2;
      const float2 scale = kHasFactors ? *reinterpret_cast<const float2*>(by_column + column) : float2{};
      const float* sum = sums + first / 2 + 2 * i;
      if (first + i / 2 * 8 >= kColumns) {
        pairs[i] = 0;  // staged, but not stored
      } else if constexpr (!kHasFactors) {
        pairs[i] = round_pair(kFloat16, sum[0], sum[1]);
      } else if constexpr (kSwapped) {
        pairs[i] = round_pair(kFloat16, scale_and_add(sum[0], scale.x, row_scales[i % 2], row_biases[i % 2]),
                              scale_and_add(sum[1], scale.y, row_scales[i % 2], row_biases[i % 2]));
      } else {
        const float2 bias = *reinterpret_cast<const float2*>(factors.bias + column);
        pairs[i] = round_pair(kFloat16, scale_and_add(sum[0], row_scales[i % 2], scale.x, bias.x),
                              scale_and_add(sum[1], row_scales[i % 2], scale.y, bias.y));
      }
    }
    if constexpr (kSwapped) {
      auto* to = reinterpret_cast<cute::uint128_t*>(staging.at(first + lane / 16 * 8 + lane % 8, 0, lane & 8));
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], *to);
    } else {
      auto* to = reinterpret_cast<cute::uint128_t*>(staging.at(lane % 16, first, lane / 16 * 8));
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], *to);
    }
  }
}

template <typename S>
__device__ __forceinline__ void store_by_tma(const Arguments& args, const S& staging, int m, int n) {
  cute::tma_store_fence();
  __syncwarp();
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

// A persistent CTA's epilogue. Each warp has a staging area of its own, so it waits for no other.
template <typename C, bool kSwapped>
__device__ __forceinline__ void stage_and_store(const Arguments& args, const typename C::Sums& sums,
                                                typename C::Shared& shared, uint8_t* memory, int warp_row) {
  const Factors factors(shared.factors, kSwapped ? C::kColumns : C::kRows, kSwapped ? C::kRows : C::kColumns);
  const Staging<kSwapped, C::kColumns> staging{memory};
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; ++slab) {
    const int first_row = warp_row + 64 * slab;
    // The last store must have read the staging area.
    if constexpr (!C::kGrouped) cute::tma_store_wait<0>();
    __syncwarp();
    const bool to_float16 = args.problem.out_dtype == FDOPS_FLOAT16;
    if (C::kRowScales || (!C::kGrouped && args.problem.bias)) {
      to_float16 ? round_into<true, true>(staging, sums[slab], factors, first_row)
                 : round_into<false, true>(staging, sums[slab], factors, first_row);
    } else {
      to_float16 ? round_into<true, false>(staging, sums[slab], factors, first_row)
                 : round_into<false, false>(staging, sums[slab], factors, first_row);
    }
    const int m = shared.tile.m + (kSwapped ? 0 : first_row);
    const int n = shared.tile.n + (kSwapped ? first_row : 0);
    if constexpr (C::kGrouped) {
      store_by_lanes(args, staging, m, shared.tile.end_m, n);
    } else {
      store_by_tma(args, staging, m, n);
    }
  }
}

template <typename C>
__device__ __forceinline__ void store_either_way(const Arguments& args, const typename C::Sums& sums,
                                                 typename C::Shared& shared, uint8_t* memory, int warp, int warp_row) {
  uint8_t* staging = memory + args.schedule.staging_offset + warp * 16 * round_up(C::kColumns, 16) * 2;
  if (C::kPersistsSwapped && C::is_swapped(args.schedule)) {
    stage_and_store<C, true>(args, sums, shared, staging, warp_row);
  } else if constexpr (C::kPersistsPlain) {
    stage_and_store<C, false>(args, sums, shared, staging, warp_row);
  }
}

// Writes a warp's 16 rows into the CTA's partial sums, which are float32 [token, weight row] whichever way the tile
// lies.
//
// With kFlips, the two weight rows of each pair change places. A store of two floats ties the first to an even
// register, where wgmma's first is too. Promotion would then add registers of the same bank, at half the speed.
template <bool kFlips, int kCount>
__device__ __forceinline__ void write_partials(const float (&sums)[kCount], bool swapped, float* partials, int pitch,
                                               int first_row) {
  const int lane = threadIdx.x % 32;
  const int row = first_row + lane / 4;
  const int column = lane % 4 * 2;
  if (swapped) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      partials[(column + i / 4 * 8 + i % 2) * pitch + (row ^ kFlips) + i / 2 % 2 * 8] = sums[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float* to = partials + (row + i / 2 % 2 * 8) * pitch + column + i / 4 * 8;
      *reinterpret_cast<float2*>(to) = {sums[i + kFlips], sums[i + !kFlips]};
    }
  }
}

// A cluster barrier that publishes shared memory alone. The plain one also waits for a fence on global memory.
__device__ __forceinline__ void publish_to_cluster() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cute::cluster_arrive_relaxed();
#else
  cute::cluster_arrive();
#endif
  cute::cluster_wait();
}

__device__ __forceinline__ float4 load_from_rank(const float* shared, int rank) {
  float4 quad;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
               : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(shared), rank))
               : "memory");
  return quad;
}

template <bool kGrouped>
__device__ __forceinline__ void store_quad(const Arguments& args, int m, int n, float4 quad) {
  const GemmProblem& problem = args.problem;
  const int64_t index = kGrouped ? args.grouped_out.index(m, n) : m * problem.n + n;
  const bool to_float16 = problem.out_dtype == FDOPS_FLOAT16;
  if (!args.schedule.quads_aligned) {
#pragma unroll 1
    for (int i = 0; i < 4 && n + i < problem.n; ++i) {
      store_output(problem, index + i, quad.x);
      quad = {quad.y, quad.z, quad.w, 0};
    }
  } else if (problem.out_dtype == FDOPS_FLOAT32) {
    static_cast<float4*>(problem.out)[index >> 2] = quad;
  } else {
    static_cast<uint2*>(problem.out)[index >> 2] = {round_pair(to_float16, quad.x, quad.y),
                                                    round_pair(to_float16, quad.z, quad.w)};
  }
}

// The CTAs that split a tile's K each take some of its tokens and add up their partial sums in the order of K.
// A thread keeps to four weight rows. It has eight loads in flight: kBatch tokens from 8 / kBatch CTAs.
template <typename C, int kBatch>
__device__ __forceinline__ void reduce_and_store(const Arguments& args, const Place& place, const float* partials,
                                                 const Factors& factors, const Tile tile) {
  const Schedule& s = args.schedule;
  const int offset = int(threadIdx.x) / s.quads;
  const int stride = C::kConsumers / s.quads;
  const int n = 4 * (threadIdx.x - offset * s.quads.value);
  const int begin = place.split * s.tokens_per_split;
  const int end = min(begin + s.tokens_per_split, min(s.tiles.m.tile, tile.end_m - tile.m));
  const int first_rank = blockIdx.y & (place.sharers - 1);
  const float4 scale = *reinterpret_cast<const float4*>(factors.weight_scale + n);
  const float4 bias = *reinterpret_cast<const float4*>(factors.bias + n);
  publish_to_cluster();
  if (offset >= stride || tile.n + n >= args.problem.n) return;

  for (int first = begin + offset; first < end; first += kBatch * stride) {
    float4 sums[kBatch] = {};
    for (int first_split = 0; first_split < s.splits; first_split += 8 / kBatch) {
      float4 parts[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int m = first + i % kBatch * stride;
        const int split = first_split + i / kBatch;
        if (m < end && split < s.splits) {
          parts[i] = load_from_rank(partials + m * s.partial_pitch + n, first_rank + split * place.sharers);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float4& sum = sums[i % kBatch];
        const float4 part = C::kPromotes ? float4{parts[i].y, parts[i].x, parts[i].w, parts[i].z} : parts[i];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int m = first + i * stride;
      if (m >= end) break;
      const float x_scale = factors.x_scale[m];
      store_quad<C::kGrouped>(
          args, tile.m + m, tile.n + n,
          {scale_and_add(sums[i].x, x_scale, scale.x, bias.x), scale_and_add(sums[i].y, x_scale, scale.y, bias.y),
           scale_and_add(sums[i].z, x_scale, scale.z, bias.z), scale_and_add(sums[i].w, x_scale, scale.w, bias.w)});
    }
  }
}

// The epilogue of a CTA that has one tile, or one range of its K. The sums take the stages' memory.
template <typename C>
__device__ __forceinline__ void add_up_and_store(const Arguments& args, const Place& place,
                                                 const typename C::Sums& sums, typename C::Shared& shared,
                                                 uint8_t* memory, int warp_row) {
  const Schedule& s = args.schedule;
  auto* partials = reinterpret_cast<float*>(memory);
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; ++slab) {
    write_partials<C::kPromotes>(sums[slab], C::is_swapped(s), partials, s.partial_pitch, warp_row + 64 * slab);
  }
  constexpr int kBatch = C::kColumns <= 32 ? 1 : C::kColumns <= 48 ? 2 : 4;
  const Factors factors(shared.factors, s.tiles.m.tile, s.tiles.n.tile);
  reduce_and_store<C, kBatch>(args, place, partials, factors, shared.tile);
}

}  // namespace fdops::cuda::gemm90
