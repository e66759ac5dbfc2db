// How the Hopper GEMM splits a problem. These are pure functions of the shape and the card.
#pragma once

#include <vector>

#include "ops/gemm/kernels.h"
#include "ops/gemm/tiles.h"

namespace fdops {

constexpr int kGemmFewTokens = 64;  // up to here, a GEMM takes as long as reading its weights

struct GemmPlan {
  GemmTile tile;
  bool swapped;              // the weights are the tile's rows and the tokens its columns
  int cluster_m, cluster_n;  // neighbouring tiles that share their loads
  int splits;                // CTAs that share a tile, each with a range of K
  int ctas_per_sm;           // 1 has more stages; 2 lets the next kernel start before this one ends

  constexpr int tile_m() const { return swapped ? tile.columns : tile.rows; }
  constexpr int tile_n() const { return swapped ? tile.rows : tile.columns; }
  constexpr int cluster_size() const { return cluster_m * cluster_n * splits; }
  // A cluster stays within one group of SMs, so clusters of more than two leave some unused.
  constexpr int usable_sms(int sms) const { return cluster_size() > 2 ? sms - sms / 8 : sms; }
  constexpr bool operator==(const GemmPlan& other) const {
    return tile == other.tile && swapped == other.swapped && cluster_m == other.cluster_m &&
           cluster_n == other.cluster_n && splits == other.splits && ctas_per_sm == other.ctas_per_sm;
  }
};

struct GemmShape {
  int64_t m, n, k;  // k counts bytes
  bool tma_output;  // the output has 16-bit elements and rows aligned to 16 bytes
  GemmFormat format = GemmFormat::kE4m3;
  bool must_swap = false;   // the rows of a scale block are no multiple of widest_scale_span
  int row_tiles = 0;        // the most that a grouped GEMM may have; 0 if it is dense
  bool fast_accum = false;  // with kE4m3, wherever the tile has such a kernel
  bool gated = false;       // as in GemmKernel. Then n counts one half.

  GemmKernel kernel(const GemmPlan& plan, bool alternates = false) const {
    GemmKernel kernel{GemmFormat::kE4m3FastAccum, plan.tile, plan.swapped, row_tiles > 0};
    if (!fast_accum || !kernel.exists()) kernel.format = format;
    kernel.alternates = alternates;
    kernel.gated = gated;
    return kernel;
  }
};

GemmShape gemm_shape(const GemmProblem& problem);

// Which of its first tile's weights a CTA fetches into L2 while it waits for the previous kernel. L2 reads 256 bytes of
// a row at a time, so asking for one step brings a pair.
struct GemmPrefetch {
  int pairs;   // at most
  int stride;  // steps from one pair to the next. The pairs in between follow in later passes.
  int cycles;  // from one pair to the next
};

// What follows from a plan.
struct GemmLayout {
  int clusters_m, clusters_n;  // to cover the output
  int band;                    // clusters along M that run before the next ones along N
  bool staged;                 // the output leaves from a staging area; otherwise by way of the partial sums
  bool persistent;             // CTAs take tile after tile; otherwise each has one
  int clusters;                // to launch
  bool alternates;             // as in GemmKernel
  int ctas_per_sm;             // the plan's, or more where that many fit
  int stages, most_stages;     // that it takes, and that there is room for
  int partial_pitch;           // floats between tokens in a tile's partial sums, which reuse the stages' memory
  int staging_offset;          // of the output; 0 where a CTA's only tile reuses the stages' memory
  int control_offset, shared_bytes;
  bool streams_weights;  // each is read once, so it need not stay in L2
  GemmPrefetch prefetch;
  int early_steps;  // before a CTA's last load, at which it lets the next kernel start
};

GemmLayout lay_out(const GemmPlan& plan, const GemmShape& shape, int sms);

cuda::TileScheduler tile_scheduler(const GemmPlan& plan, const GemmShape& shape, const GemmLayout& layout,
                                   const cuda::RowTiles& row_tiles);

// Whether there is a kernel that can run this plan.
bool can_run(const GemmPlan& plan, const GemmShape& shape);

double estimated_microseconds(const GemmPlan& plan, const GemmShape& shape, int sms);

// Every valid plan that does not plainly waste the card, the likeliest to be fastest first.
std::vector<GemmPlan> gemm_candidates(const GemmShape& shape, int sms);

GemmPlan choose_gemm_plan(const GemmShape& shape, int sms);

// For a grouped GEMM, the height of the row tiles if the largest groups have about `rows`, and then the plan.
int choose_grouped_tile_m(const GemmShape& shape, int rows);
GemmPlan choose_grouped_plan(const GemmShape& shape, int tile_m, int sms);

// The only one for a gated GEMM.
constexpr GemmPlan kGatedPlan{{128, 128}, false, 1, 1, 1, 1};

}  // namespace fdops
