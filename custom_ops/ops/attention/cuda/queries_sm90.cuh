// The warps of Hopper's prefill that bring in each tile's Q.
#pragma once

#include "ops/attention/cuda/head_slice.cuh"
#include "ops/attention/cuda/pipeline_sm90.cuh"

namespace fdops::cuda::hopper {

// This lane's of the 32 rows from `first` on. Past the tile's end, its last row stands in.
__device__ __forceinline__ int lanes_row(const RowTile& tile, int first) {
  return min(first + static_cast<int>(threadIdx.x % 32), tile.count - 1);
}

// Where that row's Q lies.
template <typename T>
__device__ __forceinline__ const T* lanes_query(const Job& p, const RowTile& tile, int first, bool is_prepared) {
  const int i = lanes_row(tile, first);
  if (is_prepared) return static_cast<const T*>(p.out) + int64_t{tile.output(p, i)} * p.head_dim;
  return head_of<T>(p.q, tile.sequence.first_row + tile.row(p, i), tile.head(p, i));
}

// A warp copies the 32 rows from `first` on, in 128-byte lines. Rows past the tile's last become zeros, since what they
// hold steers the softmax of the rows beside them.
template <typename C>
__device__ __forceinline__ void copy_rows(const Job& p, const typename C::T* own_row, int first, int tile_rows,
                                          char (&q)[C::kSlabs][kRows * 128]) {
  const int chunk = threadIdx.x % 8;
  // An MMA takes 32 bytes of one term of a split Q, where append leaves the two terms in turns of 16.
  const int from = C::kSplitQ ? (chunk & 4) | chunk % 2 * 2 | chunk / 2 % 2 : chunk;
  const int lanes_first = threadIdx.x % 32 / 8;
  const uint32_t to[] = {shared_address(q[0] + swizzled<128>(first + lanes_first, chunk)),
                         shared_address(q[0] + swizzled<128>(first + lanes_first + 4, chunk))};
#pragma unroll 1
  for (int i = 0; i < 32; i += 16) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int own = lanes_first + i + 4 * j;
      const auto* row =
          reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), own));
      const int dims = first + own < tile_rows ? p.head_dim - 8 * from : 0;
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        copy_async<16>(to[j % 2] + (i + j / 2 * 8 + slab * kRows) * 128, row + from + 8 * slab, 64 * slab < dims);
      }
    }
  }
}

// Normalises and rotates a warp's 32 rows in place, once their copy has landed. A team's rows are neighbours, so mostly
// of one token, whose angles they share.
template <typename C, bool kInterleaved>
__device__ __forceinline__ void transform_rows(const Job& p, const RowTile& tile, int first, Shared<C>& shared,
                                               int stage) {
  using Slice = HeadSlice<typename C::T, 64 * C::kSlabs>;
  Slice slice(p);
  const bool rotates = slice.has_pairs(p);
  const int64_t own_angles = RopeRow(p, tile.sequence, tile.row(p, lanes_row(tile, first))).offset;
  int64_t angles = -1;
  const auto fetch_angles = [&](int i) {
    const int64_t wanted = __shfl_sync(kAllLanes, own_angles, i, Slice::kTeam);
    if (rotates && wanted != angles) slice.angles.load(p, angles = wanted, slice.lane);
  };
  const auto chunk_of_row_0 = [&](int chunk) { return chunk / 8 * kRows * 128 + chunk % 8 * 16; };
  const int low = chunk_of_row_0(slice.chunk[0]);
  const int high = chunk_of_row_0(slice.chunk[1]);
  fetch_angles(0);
  wait_for_copies<0>();
  __syncwarp();

#pragma unroll 1
  for (int i = 0; i < Slice::kTeam; ++i) {
    const int row = swizzled<128>(first + threadIdx.x % 32 - slice.lane + i, 0);
    uint4& low_bits = *reinterpret_cast<uint4*>(shared.q[stage][0] + (row ^ low));
    uint4& high_bits = *reinterpret_cast<uint4*>(shared.q[stage][0] + (row ^ high));
    slice.unpack({{low_bits, high_bits}});
    if (__builtin_expect(p.q_norm.data != nullptr, false)) {
      slice.normalize(p);
#pragma unroll
      for (int j = 0; j < 16; j += 4) {
        const float4 weights = reinterpret_cast<const float4*>(shared.q_norm)[2 * slice.chunk[j / 8] + j / 4 % 2];
        slice.x[j] *= weights.x;
        slice.x[j + 1] *= weights.y;
        slice.x[j + 2] *= weights.z;
        slice.x[j + 3] *= weights.w;
      }
    }
    if (rotates) slice.template rotate<kInterleaved>();
    fetch_angles(min(i + 1, Slice::kTeam - 1));
    low_bits = slice.template pack<typename C::T>(0);
    high_bits = slice.template pack<typename C::T>(1);
  }
}

// Starts the copy of a tile's Q, as warp `warp` of `warps`.
template <typename C>
__device__ __forceinline__ void copy_tile(const Job& p, Shared<C>& shared, unsigned turn, int warp, int warps,
                                          bool is_prepared) {
  const RowTile& tile = shared.task(turn).tile;
  const int stage = shared.q_ring.index(turn);
  const int count = tile.count, busy_rows = shared.task(turn).busy_rows;
#pragma unroll 1
  for (int first = 32 * warp; first < busy_rows; first += 32 * warps) {
    copy_rows<C>(p, lanes_query<typename C::T>(p, tile, first, is_prepared), first, count, shared.q[stage]);
    if constexpr (C::kQuantized) {
      const float* factor = p.q_factors + tile.output(p, lanes_row(tile, first));
      copy_async<4>(shared_address(&shared.q_factors[stage][first + threadIdx.x % 32]), factor);
    }
  }
  commit_copies();
}

// Waits for that copy. The barrier counts four arrivals, however many warps there are.
template <typename C>
__device__ __forceinline__ void hand_over_tile(Shared<C>& shared, unsigned turn, int warps) {
  wait_for_copies<0>();
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
  if (threadIdx.x % 32 < 4 / warps) shared.q_ring.full(turn).arrive();
}

// Beside an 8-bit cache the first Q is brought in by the four warps that widen, which have nothing else to do yet.
template <typename C>
__device__ void stage_first_queries(const Job& p, Shared<C>& shared, int warp) {
  shared.task_ring.wait_full(0);
  copy_tile(p, shared, 0, warp, 4, true);
  hand_over_tile(shared, 0, 4);
}

// Called by C::kQueryWarps warps, of which this is number `warp`.
template <typename C>
__device__ void stage_queries(const Job& p, Shared<C>& shared, int warp) {
  using T = typename C::T;
  const bool transforms = C::kMayTransform && !p.prepares_queries;
  const bool is_prepared = !C::kDense && !transforms;
  if (transforms && p.q_norm.data) {
    if (const int dim = threadIdx.x % 128; dim < 64 * C::kSlabs) {
      shared.q_norm[dim] = dim < p.head_dim ? norm_weight<T>(p.q_norm, dim) : 0;
    }
    cutlass::arch::NamedBarrier::sync(128, 2);
  }

  if constexpr (C::kQuantized) {
    shared.task_ring.wait_full(0);
    if (shared.task(0).tile.count == 0) return;
  }

#pragma unroll 1
  for (unsigned turn = C::kQuantized;; ++turn) {
    shared.task_ring.wait_full(turn);
    const RowTile& tile = shared.task(turn).tile;
    const int stage = shared.q_ring.index(turn);
    const int count = tile.count;

    if (turn >= C::kQueryStages) {
#pragma unroll 1
      for (int first = 32 * warp; first < count; first += 32 * C::kQueryWarps) {
        const T* row = lanes_query<T>(p, tile, first, is_prepared);
#pragma unroll
        for (int dim = 0; dim < C::kDim; dim += 64) {
          if (dim < p.head_dim) prefetch_to_l2(row + dim);
        }
      }
      shared.q_ring.wait_empty(turn);
    }

    copy_tile(p, shared, turn, warp, C::kQueryWarps, is_prepared);
    if constexpr (C::kMayTransform) {
      if (transforms && 32 * warp < count) {
        p.rope.interleaved ? transform_rows<C, true>(p, tile, 32 * warp, shared, stage)
                           : transform_rows<C, false>(p, tile, 32 * warp, shared, stage);
      }
    }
    hand_over_tile(shared, turn, C::kQueryWarps);
    if (count == 0) return;
  }
}

}  // namespace fdops::cuda::hopper
