// The grouped GEMM, which multiplies each group of x's rows by that group's own weight.
//
// It takes a GemmProblem whose weight is [groups * n, k], with its scales stacked likewise, and whose m counts the rows
// that x and the output have room for. Operands and output are contiguous and aligned to 16 bytes, the output has 16
// bits, and n and k are positive multiples of 16. It has no bias. What a row outside every row tile holds does not
// matter, and its output is not written.
#pragma once

#include "backends/cuda/context.h"
#include "ops/gemm/op.h"
#include "ops/gemm/tiles.h"

namespace fdops::cuda {

// RowTiles::tile_m for problems with this dtype and these scales, where the larger groups have about `rows`.
int grouped_tile_m(const GemmProblem& problem, int rows, const Context& context);

// Columns of the output that are left as they are: `width` of them after every `run` of the GEMM's own, the last run
// included. Both are multiples of 8, and n is a multiple of `run`.
struct OutputGaps {
  int run = 1;
  int width = 0;
};

void grouped_gemm(const GemmProblem& problem, const RowTiles& row_tiles, const Context& context, OutputGaps gaps = {});

// A gated GEMM has a weight of [2 * n, k] for each group, gate's rows first, and gives silu(gate) * up. Both are first
// rounded to out_dtype. With block scales the output is e4m3, and `out_scales` gets a scale for each 128 columns of a
// row.
bool has_gated_gemm(const GemmProblem& problem, int tile_m, const Context& context);
void gated_gemm(const GemmProblem& problem, const RowTiles& row_tiles, float* out_scales, const Context& context);

}  // namespace fdops::cuda
