// What the GEMM's kernels share. Both take operands whose rows are contiguous and aligned to 16 bytes.
#pragma once

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/pairs.cuh"
#include "ops/gemm/cuda/grouped.h"
#include "ops/gemm/plan.h"
#include "ops/gemm/tiles.h"

namespace fdops::cuda {

int64_t gemm_sm80_scratch_bytes(const GemmProblem& problem, const Context& context);
int gemm_sm80_tile_m(int64_t rows);
void gemm_sm80(const GemmProblem& problem, const RowTiles& row_tiles, OutputGaps gaps, void* scratch,
               const Context& context);

// k must be positive.
void gemm_sm90(const GemmProblem& problem, const RowTiles& row_tiles, OutputGaps gaps, const GemmShape& shape,
               const GemmPlan& plan, const Context& context, float* out_scales = nullptr);

// Finds an element of an output that may have gaps.
struct OutputLayout {
  OutputLayout(const GemmProblem& problem, OutputGaps gaps)
      : pitch(problem.n + problem.n / gaps.run * gaps.width), run(gaps.run), gap(gaps.width) {}

  __device__ int64_t index(int64_t m, int n) const { return m * pitch + (n + n / run * gap); }

  int64_t pitch;
  Divisor run;
  int gap;
};

// Finds a problem's block scales. A row past the end of its matrix gets the last row's.
struct BlockScales {
  // A group's weight has `rows` rows.
  BlockScales(const GemmProblem& problem, int64_t rows)
      : x(problem.x_scale.data),
        weight(problem.weight_scale.data),
        block_rows(clamped<int64_t>(problem.scale_block.rows, 1, rows)),
        column_shift(ceil_log2(larger(problem.scale_block.columns, 1))),
        columns(ceil_div<int64_t>(problem.k, 1 << column_shift)),
        rows_per_group(ceil_div<int64_t>(rows, block_rows.value)),
        last_n(rows - 1) {}

  __device__ const float* of_x(const Tile& tile, int row) const {
    return x + int64_t{min(tile.m + row, tile.end_m - 1)} * columns;
  }
  __device__ const float* of_weight(const Tile& tile, int row) const {
    return weight + int64_t{tile.group * rows_per_group + min(tile.n + row, last_n) / block_rows} * columns;
  }

  // Starts to copy the scale that a row has at k. Past the end of K it is zero, as the operands are.
  __device__ void copy(float* to, const float* row, int k) const {
    const int column = k >> column_shift;
    copy_async<4>(shared_address(to), row + min(column, columns - 1), column < columns);
  }

  const float *x, *weight;
  Divisor block_rows;
  int column_shift, columns, rows_per_group, last_n;
};

// Loading and converting are apart so that several loads can be in flight.
__device__ __forceinline__ uint32_t load_bias_bits(const GemmProblem& problem, int64_t n) {
  if (!problem.bias) return 0;
  if (problem.out_dtype == FDOPS_FLOAT32) return static_cast<const uint32_t*>(problem.bias)[n];
  return static_cast<const uint16_t*>(problem.bias)[n];
}

__device__ __forceinline__ float bias_value(const GemmProblem& problem, uint32_t bits) {
  if (problem.out_dtype == FDOPS_FLOAT16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(problem.out_dtype == FDOPS_BFLOAT16 ? bits << 16 : bits);
}

__device__ __forceinline__ float scale_and_add(float sum, float x_scale, float weight_scale, float bias) {
  return fmaf(sum * x_scale, weight_scale, bias);
}

// Two values as float16 or bfloat16, the first in the low half.
__device__ __forceinline__ uint32_t round_pair(bool to_float16, float low, float high) {
  return to_float16 ? pack_pair<half>(low, high) : pack_pair<nv_bfloat16>(low, high);
}

__device__ __forceinline__ void store_output(const GemmProblem& problem, int64_t index, float value) {
  if (problem.out_dtype == FDOPS_FLOAT32) {
    static_cast<float*>(problem.out)[index] = value;
  } else {
    static_cast<uint16_t*>(problem.out)[index] = round_pair(problem.out_dtype == FDOPS_FLOAT16, value, 0);
  }
}

}  // namespace fdops::cuda
