// The epilogue of a gated GEMM, which stores silu(gate) * up. grouped.h says how that is rounded.
#pragma once

#include "ops/gemm/cuda/epilogue_sm90.cuh"
#include "ops/rowwise/cuda/spans.cuh"

namespace fdops::cuda::gemm90 {

template <typename T, int kCount>
__device__ __forceinline__ void apply_gate(float (&gate)[kCount], const float (&up)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float2 rounded = unpack_pair<T>(pack_pair<T>(gate[i], up[i]));
    gate[i] = rowwise::swiglu(rounded.x, rounded.y);
  }
}

// A tile is one block wide, so the four lanes that hold a row find its scale between them. Two values of e4m3 are
// staged as one output of 16 bits.
template <int kCount>
__device__ __forceinline__ void quantize_into(const Staging<16, kCount>& staging, const float (&values)[kCount],
                                              float (&scales)[2]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float row[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) row[i] = values[i / 2 * 4 + 2 * r + i % 2];
    scales[r] = rowwise::scale_for_e4m3(row, rowwise::largest_in_lanes(row, 4));
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      auto* sixteen = reinterpret_cast<uint16_t*>(staging.at(lane / 4 + 8 * r, 0, j / 2 * 8));
      sixteen[j % 2 * 4 + lane % 4] = __nv_fp8x2_e4m3(float2{row[2 * j], row[2 * j + 1]}).__x;
    }
  }
}

template <typename C>
__device__ __forceinline__ void gate_and_store(const Arguments& args, typename C::Sums& sums, const Tile tile,
                                               uint8_t* memory, int warp, int warp_row) {
  constexpr int kOutputs = C::kBlockScales ? C::kColumns / 2 : C::kColumns;  // of 16 bits, in a row
  const Staging<16, kOutputs> staging{memory + args.schedule.staging_offset + warp * 16 * kOutputs * 2};
  constexpr bool kHasFloat16Operands = std::is_same_v<typename C::Element, cute::half_t>;
  const bool is_float16 = C::kBlockScales ? args.problem.out_dtype == FDOPS_FLOAT16 : kHasFloat16Operands;
  is_float16 ? apply_gate<half>(sums[0], sums[1]) : apply_gate<nv_bfloat16>(sums[0], sums[1]);

  const int m = tile.m + warp_row;
  __syncwarp();  // the last tile has left the staging area
  if constexpr (C::kBlockScales) {
    float scales[2];
    quantize_into(staging, sums[0], scales);
    const int r = threadIdx.x % 4;
    const int row = m + threadIdx.x % 32 / 4 + 8 * r;
    if (r < 2 && row < tile.end_m) {
      args.out_scales[(row * args.problem.n + tile.n) / C::kColumns] = r == 0 ? scales[0] : scales[1];
    }
  } else {
    const Rounding<kHasFloat16Operands, false, false> rounding(Factors(nullptr, 0, 0), 0);
#pragma unroll
    for (int column = 0; column < kOutputs; column += 16)
      stage<false>(staging, rounding.patch(sums[0], column), column);
  }
  store_by_lanes(args, staging, m, tile.end_m, tile.n / (C::kColumns / kOutputs));
}

}  // namespace fdops::cuda::gemm90
