// What the kernels of moe share: a chunk of the call's tokens, and its scratch.
//
// A slot is one of a token's top_k choices. Each slot whose expert is on this rank gets a row, and the rows are sorted
// by expert, so that each product is one grouped GEMM:
//
//   kernel        reads                writes
//   dispatch      experts              the row tiles, each slot's row, and each row's token
//   copy_x        x                    x, quantised or aligned, if it needs either
//   grouped GEMM  x, gate_up           product = gate and up
//   activate      product              activations = silu(gate) * up
//   grouped GEMM  activations, down    product = the expert's output
//   combine       product, weights     out
//
// With many rows for each expert, a gated GEMM does activate's job too.
//
// The order of an expert's rows varies from run to run, but no row's result depends on its place.
//
// dispatch, the first GEMM and activate let the next kernel start only after their own wait for the one before. So
// whatever dispatch wrote is there when any kernel after that GEMM starts, and they read it without waiting.
#pragma once

#include "backends/cuda/context.h"
#include "ops/gemm/tiles.h"
#include "ops/moe/op.h"

namespace fdops::cuda {

struct ExpertCounts {
  int rows, row_tiles;
};

struct ExpertOperand {
  uint8_t* data;  // in the weights' dtype
  float* scales;  // if that is e4m3: [rows], or [rows, blocks]
};

struct MoeChunk {
  MoeProblem problem;  // of these tokens alone
  int slots;
  int tile_m;

  ExpertCounts* counts;
  GroupRows* row_tiles;
  int* row_of_slot;  // -1 if it has none
  int* token_of_row;
  ExpertOperand x;            // [tokens, hidden]
  ExpertOperand activations;  // [rows, inner]
  void* product;              // [rows, 2 * inner or hidden], in x's dtype
};

void dispatch(const MoeChunk& chunk, const Context& context);
void copy_x(const MoeChunk& chunk, const Context& context);
void activate(const MoeChunk& chunk, const Context& context);
void combine(const MoeChunk& chunk, const Context& context);

}  // namespace fdops::cuda
