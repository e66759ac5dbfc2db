// What the roles of the Hopper GEMM share: the arguments, the shared memory, and a CTA's place in its cluster.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <algorithm>
#include <cute/arch/mma_sm90.hpp>

#include "backends/cuda/hopper.cuh"
#include "ops/gemm/cuda/gemm.cuh"

namespace fdops::cuda::gemm90 {

// How one warp streams one operand.
struct Feed {
  uint64_t cache_hint;
  int offset;      // of its tile in a stage, in bytes
  int bytes;       // that a stage receives
  int slice_rows;  // that each of two CTAs loads for both; 0 if a CTA loads its own
};

// The plan and its layout, as the kernel reads them.
struct Schedule {
  TileScheduler tiles;
  Divisor quads;  // groups of four outputs in a row of a tile
  int splits;
  int steps, longer_splits;  // of K for each split; the first few take one more
  int stages, staging_offset, control_offset;
  int early_steps;  // before its last load, at which a CTA lets the next kernel start
  GemmPrefetch prefetch;
  int partial_pitch, tokens_per_split;
  bool swapped, staged;
  bool quads_aligned;  // four outputs from any multiple of four on are in one row and can be stored at once
  bool ready_early;    // this and the next as in RowTiles
  const int* x_rows;
};

struct Arguments {
  Schedule schedule;
  BlockScales block_scales;
  GemmProblem problem;
  Feed feeds[2];  // the weights', then x's
  OutputLayout grouped_out;
  float* out_scales;  // of a gated GEMM with block scales
  CUtensorMap operands[2], out;
};

// A GemmKernel as constants. Where one kernel serves both orientations, kIsSwapped is false and the schedule decides.
template <GemmFormat kFormat, int kTile, bool kIsSwapped, bool kIsGrouped, bool kInTurns, bool kIsGated>
struct Config {
  static constexpr GemmKernel kernel(bool swapped = kIsSwapped) {
    return {kFormat, kGemmTiles[kTile], swapped, kIsGrouped, kInTurns, kIsGated};
  }
  static constexpr bool kSwapped = kIsSwapped;
  static constexpr bool kGrouped = kIsGrouped;
  static constexpr bool kAlternates = kInTurns;
  static constexpr bool kGated = kIsGated;
  static constexpr bool kEitherWay = !kernel().is_compiled_for_orientation();
  static constexpr bool kStagesPlain = !kSwapped && kernel(false).can_stage();
  static constexpr bool kStagesSwapped = (kSwapped || kEitherWay) && kernel(true).can_stage();
  static constexpr bool kSplits = kernel().can_split();
  static constexpr bool kStagesSplits = kernel().can_stage_splits();

  static constexpr int kHalves = kernel().halves();
  static constexpr int kRows = kernel().tile.rows;
  static constexpr int kColumns = kernel().tile.columns;
  static constexpr int kTokens = kSwapped ? kColumns : kRows;  // unless kEitherWay
  static constexpr int kConsumers = 128 * kernel().tile.warpgroups();
  static constexpr int kThreads = kConsumers + 128;
  static constexpr int kCtasPerSm = kernel().most_ctas_per_sm();
  static constexpr int kTileThreads = kAlternates ? 128 : kConsumers;
  static constexpr int kSlabs = kHalves * kRows * 2 / kTileThreads;  // of 64 rows, for each warpgroup
  static constexpr int kStageBytes = kernel().stage_bytes();

  // A part is the bytes of K that wgmma sums before they are promoted: added to float32 registers, times their block
  // scales if they have any.
  static constexpr bool kBlockScales = has_block_scales(kFormat);
  static constexpr bool kRowScales = !kBlockScales && !is_16_bit(kFormat);
  static constexpr bool kPromotes = promotes(kFormat);
  static constexpr int kPartBytes = kFormat == GemmFormat::kNarrowBlocks ? 32 : kGemmStepK;
  static constexpr int kScaleSpan = kernel().scale_span();
  static constexpr int kColumnScales = kernel().column_scales();
  static constexpr int kScalePitch = kernel().scale_pitch();
  static constexpr bool kPairsSteps = kernel().pairs_steps();

  // Consumers that need more than an even share of the registers take them from the producers.
  static constexpr int kRegisters = kConsumers == 3 * 128           ? 152
                                    : kRows * kColumns >= 128 * 128 ? 232
                                    : kPairsSteps && kColumns >= 64 ? 216
                                                                    : 0;

  using Fp8 = std::conditional_t<kFormat == GemmFormat::kE5m2, cute::float_e5m2_t, cute::float_e4m3_t>;
  using Half = std::conditional_t<kFormat == GemmFormat::kFloat16, cute::half_t, cute::bfloat16_t>;
  using Element = std::conditional_t<is_16_bit(kFormat), Half, Fp8>;
  using MmaShape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<32 / sizeof(Element)>>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, MmaShape>());
  using Sums = float[kSlabs][kColumns / 2];

  // Shared memory holds the stages (the tile's rows, then its columns, 128 bytes of K each), the staging area of the
  // output, and this.
  struct Shared {
    Barrier full[kGemmMaxStages], empty[kGemmMaxStages];
    Barrier scales_full[kGemmScaleBatches], scales_empty[kGemmScaleBatches];
    Barrier factors_full, factors_empty;  // which also guard `tile`
    Barrier previous_ended;               // the kernel before this one
    alignas(16) Tile tile;
    float factors[kRows + kColumns + std::max(kRows, kColumns)];
    float scales[kGemmScaleBatches][kGemmBatchParts][kBlockScales ? kScalePitch : 1];
  };
  static_assert(sizeof(Shared) <= kernel().control_bytes());

  static __device__ bool is_swapped(const Schedule& s) { return kEitherWay ? s.swapped : kSwapped; }
};

// What the epilogue applies to a tile, in Shared::factors. The scales are 1 unless the format has one for each row.
struct Factors {
  float *x_scale, *weight_scale, *bias;
  __device__ Factors(float* all, int tile_m, int tile_n)
      : x_scale(all), weight_scale(all + tile_m), bias(all + tile_m + tile_n) {}
};

// A CTA's place in its cluster. The grid is (cluster, rank), and ranks count tiles along M first, then tiles along N,
// then ranges of K.
struct Place {
  int m, n, split;
  int sharers;  // CTAs with the same range of K
  int first_step, steps;

  __device__ explicit Place(const Schedule& s) {
    const int rank = blockIdx.y;
    const int shift_m = s.tiles.m.shift;
    const int shift_n = s.tiles.n.shift;
    m = rank & shift_m;
    n = rank >> shift_m & shift_n;
    split = rank >> (shift_m + shift_n);
    sharers = 1 << (shift_m + shift_n);
    first_step = split * s.steps + min(split, s.longer_splits);
    steps = s.steps + (split < s.longer_splits);
  }
};

// Calls `visit(tile, is_last)` for each of a CTA's tiles. A grouped GEMM reads the next from memory in the meantime.
template <typename C, typename Visit>
__device__ __forceinline__ void for_each_tile(const Schedule& s, const Place& place, Tile tile, int units,
                                              Visit visit) {
  for (int unit = blockIdx.x + gridDim.x;; unit += gridDim.x) {
    const bool is_last = unit >= units;
    Tile next;
    if (C::kGrouped && !is_last) next = s.tiles.tile(true, unit, place.m, place.n);
    visit(tile, is_last);
    if (is_last) return;
    tile = C::kGrouped ? next : s.tiles.tile(false, unit, place.m, place.n);
  }
}

}  // namespace fdops::cuda::gemm90
