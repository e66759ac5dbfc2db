// Running sums of work over the batch, computed by one CTA. Each thread takes a run of neighbouring sequences.
#pragma once

#include "cuda/attention/stages.cuh"

namespace fdops::cuda {

template <int kThreads>
struct BatchScan {
  int begin, end;      // this thread's sequences
  int64_t before = 0;  // the work of all earlier sequences
  int64_t own = 0, total = 0;

  template <typename Work>
  __device__ BatchScan(const Job& p, Work work) {
    __shared__ int64_t warp_totals[kThreads / 32];
    const int run = ceil_div(p.batch, kThreads), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    begin = min(static_cast<int>(threadIdx.x) * run, p.batch), end = min(begin + run, p.batch);
#pragma unroll 1
    for (int b = begin; b < end; ++b) own += work(read_sequence(p, b));

    int64_t through = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane >= step) through += earlier;
    }
    if (lane == 31) warp_totals[warp] = through;
    __syncthreads();
#pragma unroll
    for (int w = 0; w < kThreads / 32; ++w) {
      if (w == warp) before = total + through - own;
      total += warp_totals[w];
    }
  }
};

// Where a CTA's share of the decode line begins.
struct DecodeShare {
  int64_t size;   // of every full share, in tiles
  int64_t tiles;  // of this one; if 0, there is no cursor
  DecodeCursor cursor;

  template <int kThreads>
  __device__ static DecodeShare find(const Job& p, int cta, int ctas) {
    __shared__ DecodeCursor found;
    const BatchScan<kThreads> scan(p, [&](const Sequence& s) { return decode_tiles(p, s); });
    const int64_t size = ceil_div<uint64_t>(scan.total, ctas), start = cta * size;
    if (start >= scan.total) return {};
    if (int64_t left = start - scan.before; 0 <= left && left < scan.own) {
      int b = scan.begin;
      for (; b + 1 < scan.end; ++b) {
        const int64_t tiles = decode_tiles(p, read_sequence(p, b));
        if (left < tiles) break;
        left -= tiles;
      }
      found = DecodeCursor::at(p, b, left);
    }
    __syncthreads();
    return {size, smaller(size, scan.total - start), found};
  }
};

}  // namespace fdops::cuda
