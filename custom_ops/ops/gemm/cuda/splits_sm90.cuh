// How the CTAs of the Hopper GEMM that split a tile's K add up their sums. These pass through the stages' memory.
//
// Two CTAs add them in registers, and go on to epilogue_sm90.cuh. With more splits, or with an output that TMA cannot
// store, each CTA writes out all its sums as a matrix, and then adds up and stores some of the tokens.
//
// With kFlips, the two sums of each pair change places in memory. A store of two floats ties the first to an even
// register, where wgmma's first is too. Promotion would then add registers of the same bank, at half the speed.
#pragma once

#include "ops/gemm/cuda/tile_sm90.cuh"

namespace fdops::cuda::gemm90 {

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

__device__ __forceinline__ uint32_t address_in_rank(const void* shared, int rank) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(shared), rank);
}

__device__ __forceinline__ float4 load_from_cluster(uint32_t address) {
  float4 quad;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
               : "r"(address)
               : "memory");
  return quad;
}

// The even warpgroups keep their sums in the first of two CTAs, and the odd ones in the second. Each thread that keeps
// its sums adds those of the same thread in the other CTA, which pass behind the staging area. Returns whether it did.
template <typename C>
__device__ __forceinline__ bool add_other_split(typename C::Sums& sums, const Place& place, uint8_t* memory, int warp) {
  constexpr int kSlabQuads = C::kColumns / 8;
  constexpr int kQuads = C::kSlabs * kSlabQuads;
  constexpr int kFlips = C::kPromotes;
  constexpr int kStagingBytes = C::kernel().staging_bytes();
  const int warpgroup = warp / 4;
  const bool keeps = warpgroup % 2 == place.split;
  float4* quads = reinterpret_cast<float4*>(memory + kStagingBytes) + warpgroup / 2 * kQuads * 128 + threadIdx.x % 128;
  if (!keeps) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* sum = sums[i / kSlabQuads] + i % kSlabQuads * 4;
      quads[128 * i] = {sum[0 ^ kFlips], sum[1 ^ kFlips], sum[2 ^ kFlips], sum[3 ^ kFlips]};
    }
  }
  publish_to_cluster();
  if (!keeps) return false;

  const uint32_t other_quads = address_in_rank(quads, blockIdx.y ^ place.sharers);
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    float* sum = sums[i / kSlabQuads] + i % kSlabQuads * 4;
    const float4 quad = load_from_cluster(other_quads + 128 * i * sizeof(float4));
    sum[0 ^ kFlips] += quad.x;
    sum[1 ^ kFlips] += quad.y;
    sum[2 ^ kFlips] += quad.z;
    sum[3 ^ kFlips] += quad.w;
  }
  return true;
}

// Writes a warp's 16 rows into the CTA's partial sums, which are float32 [token, weight row] whichever way the tile
// lies.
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
          const int rank = first_rank + split * place.sharers;
          parts[i] = load_from_cluster(address_in_rank(partials + m * s.partial_pitch + n, rank));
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

// The whole epilogue of a CTA whose output is not staged. It has one tile, or one range of a tile's K.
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
