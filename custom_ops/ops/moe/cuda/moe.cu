// Cuts a call of moe into chunks of tokens, which bounds its scratch, and launches the kernels of chunk.h for each.
#include <algorithm>
#include <cmath>

#include "backends/cuda/launch.cuh"
#include "ops/gemm/cuda/grouped.h"
#include "ops/moe/cuda/chunk.h"
#include "ops/moe/cuda/few_tokens.h"
#include "ops/moe/experts.h"
#include "runtime/arena.h"

namespace fdops::cuda {
namespace {

// Each chunk reads the weights again, so these are set to hold the usual prefill in one.
constexpr int64_t kMaxChunkSlots = 65536;
constexpr int64_t kMaxChunkBytes = int64_t{1} << 30;

constexpr int kSmallestTileM = 16;

// The bytes that a row has in an operand of so many columns.
struct OperandBytes {
  OperandBytes(const MoeProblem& p, int columns)
      : data(columns * element_bytes(p.weight_dtype)),
        scales(sizeof(float) * (p.scale_block ? ceil_div(columns, p.scale_block.columns) : 1)) {}
  int64_t data, scales;
};

int64_t product_row_bytes(const MoeProblem& p) { return std::max(p.hidden, 2 * p.inner) * element_bytes(p.dtype); }

int64_t chunk_tokens(const MoeProblem& p) {
  const OperandBytes x(p, p.hidden);
  const OperandBytes activations(p, p.inner);
  const int64_t row_bytes = x.data / p.top_k + x.scales + activations.data + activations.scales + product_row_bytes(p);
  return equal_chunk_tokens(p, std::min(kMaxChunkSlots, kMaxChunkBytes / row_bytes));
}

// The most that any routing needs: an expert's first row opens a tile, and so does each tile_m-th after it.
int most_row_tiles(const MoeProblem& p, int slots, int tile_m) {
  const int experts = std::min(p.expert_count, slots);
  return experts + (slots - experts) / tile_m;
}

// Points a chunk at its parts of the scratch, and returns their size.
int64_t lay_out_scratch(const MoeProblem& p, void* scratch, MoeChunk& chunk) {
  const int tokens = chunk_tokens(p);
  const int slots = tokens * p.top_k;
  const OperandBytes x(p, p.hidden);
  const OperandBytes activations(p, p.inner);
  Arena arena(scratch);
  arena.take(chunk.counts, 1);
  arena.take(chunk.row_tiles, most_row_tiles(p, slots, kSmallestTileM));
  arena.take(chunk.row_of_slot, slots);
  arena.take(chunk.token_of_row, slots);
  arena.take(chunk.x.data, tokens * x.data);
  arena.take(chunk.x.scales, slots * x.scales / sizeof(float));
  arena.take(chunk.activations.data, slots * activations.data);
  arena.take(chunk.activations.scales, slots * activations.scales / sizeof(float));
  chunk.product = arena.take<char>(slots * product_row_bytes(p));
  return arena.bytes();
}

// What nearly every expert stays below if tokens choose at random. One that has more only takes further tiles.
int likely_most_rows(const MoeChunk& chunk) {
  const double mean = double(chunk.slots) / chunk.problem.expert_count;
  return std::min<double>(mean + 2.5 * std::sqrt(mean), chunk.problem.tokens);
}

void run_chunk(MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  chunk.slots = p.tokens * p.top_k;
  const bool copies_x = p.weight_dtype != p.dtype || !is_aligned(p.x, 16);
  const ExpertInput x{copies_x ? chunk.x.data : p.x, chunk.x.scales, chunk.slots, p.hidden};
  const ExpertInput activations{chunk.activations.data, chunk.activations.scales, chunk.slots, p.inner};
  const GemmProblem gate_up = expert_gemm(p, x, p.gate_up, 2 * p.inner, chunk.product);
  const GemmProblem gated = expert_gemm(p, x, p.gate_up, p.inner, chunk.activations.data);
  const GemmProblem down = expert_gemm(p, activations, p.down, p.hidden, chunk.product);
  chunk.tile_m = grouped_tile_m(gate_up, likely_most_rows(chunk), context);
  RowTiles row_tiles{chunk.row_tiles, &chunk.counts->row_tiles, most_row_tiles(p, chunk.slots, chunk.tile_m),
                     chunk.tile_m, p.expert_count};

  dispatch(chunk, context);
  if (copies_x) copy_x(chunk, context);
  row_tiles.x_rows = chunk.token_of_row;
  if (has_gated_gemm(gated, chunk.tile_m, context)) {
    gated_gemm(gated, row_tiles, chunk.activations.scales, context);
  } else {
    grouped_gemm(gate_up, row_tiles, context);
    activate(chunk, context);
  }
  row_tiles.x_rows = nullptr;
  row_tiles.ready_early = true;
  grouped_gemm(down, row_tiles, context);
  combine(chunk, context);
}

}  // namespace
}  // namespace fdops::cuda

int64_t fdops::scratch_bytes(const MoeProblem& p, const cuda::Context&) {
  cuda::MoeChunk unused;
  return cuda::lay_out_scratch(p, nullptr, unused);
}

void fdops::run(const MoeProblem& p, const cuda::Context& context, void* scratch) {
  cuda::MoeChunk chunk{p};
  cuda::lay_out_scratch(p, scratch, chunk);
  if (cuda::suits_few_tokens(p)) return cuda::run_few_tokens(p, context, static_cast<float*>(chunk.product));
  const int64_t tokens = cuda::chunk_tokens(p);
  for (int64_t first = 0; first < p.tokens; first += tokens) {
    const int64_t first_byte = first * p.hidden * element_bytes(p.dtype);
    chunk.problem.tokens = std::min(tokens, p.tokens - first);
    chunk.problem.x = static_cast<const char*>(p.x) + first_byte;
    chunk.problem.out = static_cast<char*>(p.out) + first_byte;
    chunk.problem.weights = p.weights + first * p.top_k;
    chunk.problem.experts = p.experts + first * p.top_k;
    cuda::run_chunk(chunk, context);
  }
}
