// Which kernels the Hopper GEMM has. Each is one format and one tile of the same template.
#pragma once

#include <numeric>

#include "ops/gemm/op.h"

namespace fdops {

constexpr int kGemmStepK = 128;  // bytes of K per pipeline stage
constexpr int kGemmMaxStages = 16;
constexpr int kGemmMaxCluster = 8;

enum class GemmFormat {
  kE4m3,  // this and the next two have a scale for each row
  kE4m3FastAccum,
  kE5m2,
  kBlocks,        // e4m3, with scales for each 128 of K
  kNarrowBlocks,  // for each 32 or 64
  kFloat16,
  kBfloat16
};

constexpr bool has_block_scales(GemmFormat f) { return f == GemmFormat::kBlocks || f == GemmFormat::kNarrowBlocks; }
constexpr bool is_16_bit(GemmFormat f) { return f == GemmFormat::kFloat16 || f == GemmFormat::kBfloat16; }

// Whether wgmma's sums are added to float32 registers as they go, which takes as many registers again.
constexpr bool promotes(GemmFormat f) { return f != GemmFormat::kE4m3FastAccum && !is_16_bit(f); }

// Leaves fast_accum aside, which only some tiles use.
inline GemmFormat format_of(const GemmProblem& problem) {
  if (problem.scale_block) return problem.scale_block.columns == 128 ? GemmFormat::kBlocks : GemmFormat::kNarrowBlocks;
  if (problem.dtype == FDOPS_FLOAT16) return GemmFormat::kFloat16;
  if (problem.dtype == FDOPS_BFLOAT16) return GemmFormat::kBfloat16;
  return problem.dtype == FDOPS_FLOAT8_E5M2 ? GemmFormat::kE5m2 : GemmFormat::kE4m3;
}

// A CTA's share of the output as wgmma sees it: rows come in blocks of 64, columns in steps of 8. The rows are tokens
// and the columns are rows of the weight, unless the tile is swapped.
struct GemmTile {
  int rows, columns;
  constexpr bool operator==(GemmTile other) const { return rows == other.rows && columns == other.columns; }
  constexpr int area() const { return rows * columns; }
  constexpr int warpgroups() const { return rows == 256 ? 2 : rows / 64; }
};

// Tuning files name them, so none may go.
constexpr GemmTile kGemmTiles[] = {{64, 16},   {64, 32},   {64, 48},   {64, 64},   {64, 80},   {64, 96},   {128, 16},
                                   {128, 32},  {128, 48},  {128, 64},  {128, 80},  {128, 96},  {128, 104}, {128, 112},
                                   {128, 120}, {128, 128}, {128, 136}, {128, 144}, {128, 152}, {128, 160}, {128, 168},
                                   {128, 176}, {128, 192}, {128, 208}, {192, 80},  {192, 96},  {192, 104}, {192, 112},
                                   {192, 128}, {256, 96},  {256, 112}, {256, 120}, {256, 128}};

// Block scales reach shared memory in a ring of batches. A batch has a row of scales for each of several parts of K.
constexpr int kGemmScaleBatches = 2;
constexpr int kGemmBatchParts = 8;

// Unless a tile is swapped, a run of its columns shares a block scale, which saves a multiplication for each sum. So
// the rows of a scale block must be a multiple of this.
constexpr int widest_scale_span(GemmFormat f) { return f == GemmFormat::kBlocks ? 128 : 16; }

struct GemmKernel {
  GemmFormat format;
  GemmTile tile;
  bool swapped;
  bool grouped;
  // The warpgroups take whole tiles in turn, so that one multiplies while the other stores. Otherwise they share each.
  bool alternates = false;
  // The tile's columns come from both halves of a group's weight, as grouped.h describes.
  bool gated = false;

  // The rarer a format, the fewer its tiles, which keeps the build short.
  constexpr bool exists() const {
    const bool is_square = tile == GemmTile{128, 128};
    const bool is_coarse = tile.columns == 16 || tile.columns % 32 == 0;
    if (gated) {
      return is_square && grouped && !swapped && !alternates && (format == GemmFormat::kBlocks || is_16_bit(format));
    }
    if (alternates && (promotes(format) || tile.rows != 128 || tile.columns < 128 || tile.columns > 192)) return false;
    if (format == GemmFormat::kNarrowBlocks) {
      return swapped ? tile == GemmTile{128, 16} || tile == GemmTile{128, 64} : is_square;
    }
    if (grouped) {
      if (format == GemmFormat::kE4m3FastAccum || format == GemmFormat::kE5m2) return false;
      return swapped ? tile.rows == 128 && tile.columns <= 64 && is_coarse : is_square || tile == GemmTile{128, 192};
    }
    if (tile == GemmTile{128, 32}) return false;  // it is for groups
    // These only fill gaps between the others' waves.
    if (tile.columns % 16 != 0) return format == GemmFormat::kE4m3 && swapped;
    if (tile.columns == 112 || tile.rows == 192 || tile == GemmTile{256, 96}) return format == GemmFormat::kE4m3;
    // Smaller tiles wait for memory, so fast_accum would gain them nothing.
    if (format == GemmFormat::kE4m3FastAccum) return tile.area() >= 128 * 128;
    if (format == GemmFormat::kBlocks) {
      return swapped ? tile.columns <= 64 || is_square : tile.columns >= 48 && tile.columns <= 192;
    }
    return !is_16_bit(format) || is_coarse;
  }

  constexpr int halves() const { return gated ? 2 : 1; }
  constexpr int stage_bytes() const { return (tile.rows + halves() * tile.columns) * kGemmStepK; }
  // For staged output, a slab of each warpgroup at a time.
  constexpr int staging_bytes() const {
    return tile.warpgroups() * 64 * round_up(tile.columns, 16) * (gated && has_block_scales(format) ? 1 : 2);
  }

  // Otherwise one kernel serves a tile whichever way it lies.
  constexpr bool is_compiled_for_orientation() const {
    return grouped || has_block_scales(format) || tile.columns % 16 != 0;
  }

  // Whether its only warpgroup has two steps in flight, each with sums of its own.
  constexpr bool pairs_steps() const { return tile.warpgroups() == 1 && promotes(format) && !has_block_scales(format); }

  // Small tiles leave registers for a second CTA.
  constexpr int most_ctas_per_sm() const {
    return !grouped && tile.area() <= (has_block_scales(format) ? 128 * 48 : 128 * 64) ? 2 : 1;
  }

  // Whether it has the epilogue that stages the output, and the one that adds up any number of splits.
  constexpr bool can_stage() const { return grouped || swapped || tile.columns >= 48; }
  constexpr bool can_split() const { return !alternates && (!grouped || tile.columns == 16); }
  // Whether it can also stage what two splits add up. That code slows a large block-scaled tile's main loop.
  constexpr bool can_stage_splits() const {
    return can_split() && !grouped && !(has_block_scales(format) && tile.area() >= 128 * 128);
  }

  // The columns in such a run. A tile starts at a multiple of it.
  constexpr int scale_span() const { return swapped ? 1 : std::gcd(tile.columns, widest_scale_span(format)); }

  // The floats in a row of a batch: a scale for each of the tile's rows, then its columns' in each half. The last four
  // keep the copies into a batch free of bank conflicts.
  constexpr int column_scales() const { return tile.columns / scale_span(); }
  constexpr int scale_pitch() const { return round_up(tile.rows + halves() * column_scales(), 32) + 4; }

  // Shared memory for barriers, scales and bias.
  constexpr int control_bytes() const {
    return 3072 + (has_block_scales(format) ? kGemmScaleBatches * kGemmBatchParts * scale_pitch() * 4 : 0);
  }
};

}  // namespace fdops
