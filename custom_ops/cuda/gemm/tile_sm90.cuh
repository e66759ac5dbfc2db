// What the roles of the Hopper GEMM share: the arguments, the shared memory, and where a CTA's tiles lie.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <algorithm>
#include <cute/arch/mma_sm90.hpp>

#include "cuda/common/hopper.cuh"
#include "cuda/gemm/gemm.cuh"

namespace fdops::cuda::gemm90 {

struct Arguments {
  CUtensorMap x, weight, out;
  GemmProblem problem;
  GemmPlan plan;
  GemmLayout layout;
  int stage_load_bytes;
  bool quads_aligned;  // four outputs from any multiple of four on are in one row and can be stored at once
};

// Shared memory holds the stages (the tile's rows, then its columns, 128 bytes of K each), the staging area of a
// persistent CTA's output, and this.
template <int kRows, int kColumns>
struct Control {
  Barrier full[kGemmMaxStages], empty[kGemmMaxStages];
  Barrier factors_full, factors_empty;
  alignas(16) float factors[kRows + kColumns + std::max(kRows, kColumns)];
};

// A tile's scales and bias, in Control::factors.
struct Factors {
  float *x_scale, *weight_scale, *bias;
  __device__ Factors(float* all, int tile_m, int tile_n)
      : x_scale(all), weight_scale(all + tile_m), bias(all + tile_m + tile_n) {}
};

// A place in the ring of stages. The phase flips with each lap.
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;
  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// A CTA's place in its cluster. Ranks count tiles along M first, then tiles along N, then ranges of K.
struct Place {
  int m, n, split;
  int sharers;  // CTAs with the same range of K
  int first_step, steps;
  int first_unit, unit_stride, units;  // a unit is what one cluster computes at a time

  __device__ explicit Place(const Arguments& args) {
    const GemmPlan& plan = args.plan;
    const int rank = cute::block_rank_in_cluster();
    m = rank & (plan.cluster_m - 1);
    n = rank >> (plan.cluster_m - 1) & (plan.cluster_n - 1);
    split = rank >> (plan.cluster_m + plan.cluster_n - 2);
    sharers = plan.cluster_m * plan.cluster_n;
    const uint32_t all_steps = ceil_div<uint32_t>(args.problem.k, kGemmStepK);
    first_step = all_steps * split / plan.splits;
    steps = all_steps * (split + 1) / plan.splits - first_step;
    first_unit = cute::cluster_id_in_grid().x;
    unit_stride = cute::cluster_grid_dims().x;
    units = args.layout.clusters_m * args.layout.clusters_n;
  }
};

struct Corner {
  int m, n;
};

// Units go down a band of tokens before they move along N, so the band stays in L2 and each weight is read once for it.
// A tile that would overhang the output moves back instead, since TMA is slow to fill what is out of bounds. Where
// tiles then overlap, both write the same bits.
__device__ __forceinline__ Corner tile_corner(const Arguments& args, const Place& place, uint32_t unit) {
  const GemmPlan& plan = args.plan;
  const uint32_t band = args.layout.band, band_units = band * args.layout.clusters_n;
  const uint32_t band_start = unit / band_units * band, within = unit % band_units;
  const uint32_t height = min(band, args.layout.clusters_m - band_start);
  const int tile_m = (band_start + within % height) * plan.cluster_m + place.m;
  const int tile_n = within / height * plan.cluster_n + place.n;
  return {max(min(tile_m * plan.tile_m(), int(args.problem.m) - plan.tile_m()), 0),
          max(min(tile_n * plan.tile_n(), int(args.problem.n) - plan.tile_n()), 0)};
}

}  // namespace fdops::cuda::gemm90
