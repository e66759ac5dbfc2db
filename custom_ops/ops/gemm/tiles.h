// The tile scheduler: which part of the output a CTA computes. Every CUDA GEMM uses it, and the host can run it too.
//
// A unit is the tiles that one cluster of CTAs computes at a time. Units are numbered down a band of row tiles before
// they move along N, so that the band of x stays in L2 and each weight is read once for it:
//
//              N ->
//     band 0   0  3  6
//              1  4  7
//              2  5  8
//     band 1   9 11 13
//             10 12 14
//
// A grouped GEMM has a weight matrix for each group of x's rows, and only the device knows how large the groups are.
// So an earlier kernel lists its row tiles, each within one group, and a band is one of those.
#pragma once

#include "backends/cuda/integers.h"

namespace fdops::cuda {

// One row tile.
struct alignas(16) GroupRows {
  int group;
  int first, end;  // rows of x, and of the output
};

// The row tiles of a grouped GEMM, in device memory.
struct RowTiles {
  const GroupRows* list;  // null for a dense GEMM
  const int* count;
  int capacity;  // of the list
  int tile_m;    // the most rows that one has
  int groups;
  // Whether these and the weights were written before the previous kernel let this one start. If so, the weights are
  // on their way while that kernel still runs.
  bool ready_early;
  // Optional: for each row, the row of x that it reads, within 4 GiB. Its scales are its own all the same.
  const int* x_rows;
};

struct Tile {
  int group;
  int m, n;   // its first row and column
  int end_m;  // the rows from here on are another group's, or do not exist
};

// How one axis of the output is cut.
struct TileAxis {
  int tile;
  int shift;  // a cluster has 1 << shift tiles along this axis
  // No tile starts later than this. One that would moves back, since TMA is slow to fill what is out of bounds. Where
  // tiles then overlap, both write the same bits.
  int last = INT32_MAX;

  FDOPS_HOST_DEVICE int start(int cluster, int rank) const { return smaller(((cluster << shift) + rank) * tile, last); }
};

// A short GEMM feels every division and every line of constant memory, so the host works out all that it can.
class TileScheduler {
 public:
  // With `row_tiles`, clusters_m is their capacity and the band must be 1.
  TileScheduler(int rows, TileAxis m, TileAxis n, int clusters_m, int clusters_n, int band, const RowTiles& row_tiles)
      : m(m),
        n(n),
        rows_(rows),
        units_(clusters_m * clusters_n),
        full_band_units_(units_ - clusters_m % band * clusters_n),
        band_units_(band * clusters_n),
        band_(band),
        last_band_(larger(clusters_m % band, 1)),
        row_tiles_(row_tiles.list),
        row_tile_count_(row_tiles.count) {}

  FDOPS_HOST_DEVICE bool is_grouped() const { return row_tiles_ != nullptr; }

  FDOPS_HOST_DEVICE int units(bool grouped) const { return grouped ? *row_tile_count_ * band_units_.value : units_; }

  // The tile of the CTA that has these ranks in its cluster. `grouped` is a constant where a kernel knows it.
  FDOPS_HOST_DEVICE Tile tile(bool grouped, int unit, int rank_m = 0, int rank_n = 0) const {
    const int band = unit / band_units_;
    const int within = unit - band * band_units_.value;
    if (grouped) {
      const GroupRows rows = row_tiles_[band];
      return {rows.group, rows.first, n.start(within, rank_n), rows.end};
    }
    const Divisor height = unit < full_band_units_ ? band_ : last_band_;
    const int column = within / height;
    const int row = band * band_.value + within - column * height.value;
    return {0, m.start(row, rank_m), n.start(column, rank_n), rows_};
  }

  TileAxis m, n;

 private:
  int rows_;
  int units_, full_band_units_;
  Divisor band_units_, band_, last_band_;
  const GroupRows* row_tiles_;
  const int* row_tile_count_;
};

}  // namespace fdops::cuda
