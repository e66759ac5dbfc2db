// What the two absorbed kernels share: one warp's softmax for 16 rows, and the storing of its results.
#pragma once

#include "ops/attention/cuda/results.cuh"
#include "ops/attention/cuda/warp_lists.cuh"
#include "ops/latent_attention/cuda/launches.cuh"

namespace fdops::cuda::mla {

struct WarpSoftmax : Softmax {
  VisibleKeys visible;
  ScoreScale scale;
  float factor;  // the scale's sign, and what turns the cache's keys into real ones

  __device__ WarpSoftmax(const Job& p, const RowTile& tile, int first_row)
      : scale(p), factor(scale_sign(p) * (p.k_scale.data ? nan_unless_usable(p.k_scale[0]) : 1)) {
    visible.set(p, tile, first_row);
  }

  // Turns the scores of the keys from `first_key` on into weights.
  template <typename T, int kCount>
  __device__ void weigh(uint32_t (&weights)[kCount / 2], float (&scores)[kCount], int first_key) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= factor;
    visible.mask(scores, first_key);
    update(scores, scale);
    pack_weights<T>(weights, scores);
  }
};

// The four lanes that share a row swap words, so that lane q ends with word q of each.
__device__ __forceinline__ uint4 transpose_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? words[i] : words[i + distance], distance);
      words[i] = is_upper ? received : words[i];
      words[i + distance] = is_upper ? words[i + distance] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Stores one of a lane's two rows of an accumulator whose columns are the latent's from `first_dim` on. A whole tile's
// result replaces its queries, which no other piece reads.
template <typename T, int r, int kCount>
__device__ __forceinline__ void store_row(const Job& p, const Piece& piece, int row, RowStats stats, int first_dim,
                                          const float (&values)[kCount]) {
  static_assert(kCount % 16 == 0);
  const bool exists = row < piece.tile.count;
  if (!__any_sync(kAllLanes, exists)) return;
  if (piece.slot == kToOutput) {
    const RowEnd end = RowEnd::of(p, piece.tile, min(row, piece.tile.count - 1));
    const float factor = end.finish(p, stats, /*write_lse=*/false);
    T* out = static_cast<T*>(p.out) + int64_t{end.output} * p.value_dim;
#pragma unroll
    for (int first = 0; first < kCount; first += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack_pair<T>(values[first + 4 * i + 2 * r] * factor, values[first + 4 * i + 2 * r + 1] * factor);
      }
      const uint4 chunk = transpose_in_row(pairs);
      const int dim = first_dim + 2 * first + threadIdx.x % 4 * 8;
      if (exists && dim < p.value_dim) *reinterpret_cast<uint4*>(out + dim) = chunk;
    }
  } else if (exists) {
    const int lane_dim = first_dim + threadIdx.x % 4 * 2;
    if (lane_dim == 0) p.partial_stats[piece.slot + row] = stats;
    float* partial = p.partial_values + int64_t{piece.slot + row} * p.value_dim;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float2 pair = {values[4 * i + 2 * r], values[4 * i + 2 * r + 1]};
      if (lane_dim + 8 * i < p.value_dim) *reinterpret_cast<float2*>(partial + lane_dim + 8 * i) = pair;
    }
  }
}

// Both of them. nvcc would unroll a loop over the two too late to keep the values in registers.
template <typename T, int kCount>
__device__ __forceinline__ void store_rows(const Job& p, const Piece& piece, int warps_first_row,
                                           const RowStats (&stats)[2], int first_dim, const float (&values)[kCount]) {
  const int row = warps_first_row + threadIdx.x % 32 / 4;
  store_row<T, 0>(p, piece, row, stats[0], first_dim, values);
  store_row<T, 1>(p, piece, row + 8, stats[1], first_dim, values);
}

}  // namespace fdops::cuda::mla
