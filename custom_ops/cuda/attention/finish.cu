// The last kernel of a call: merges the units that decode split, zeroes the padding, and reports bad metadata as NaN.
//
// The grid is decode's. The CTAs of share c look at the unit that runs on into share c + 1. The CTAs that thus find the
// same unit divide its outputs between them. All of that is worked out while decode still runs.
#include "cuda/attention/batch_scan.cuh"
#include "cuda/attention/head_slice.cuh"
#include "cuda/attention/softmax.cuh"

namespace fdops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPiecesAtOnce = 4;

// Called by the whole CTA.
__device__ bool is_sound(const Job& p, const Sequence& s) {
  if (!s.valid) return false;
  bool bad = false;
  const int last_block = (s.length - 1) / p.per_block;
#pragma unroll 4
  for (int i = s.first_key(p) / p.per_block + threadIdx.x; i <= last_block; i += kThreads) {
    bad |= cache_row(p, s.table(p)[i], 0, 0) < 0;
  }
  if (p.positions.data) {
#pragma unroll 4
    for (int row = threadIdx.x; row < s.rows; row += kThreads) bad |= !RopeRow(p, s, row).in_table;
  }
  return !__syncthreads_or(bad);
}

// Thread `thread` of `threads` does its part in setting every output of the rows to `value`.
template <typename T>
__device__ void fill_rows(const Job& p, int begin, int end, float value, float lse, int thread, int threads) {
  const uint32_t pair = pack_pair<T>(value, value);
  const int64_t row_chunks = int64_t{p.heads} * p.head_dim / 8;
  for (int64_t i = begin * row_chunks + thread; i < end * row_chunks; i += threads) {
    static_cast<uint4*>(p.out)[i] = {pair, pair, pair, pair};
  }
  for (int i = begin * p.heads + thread; p.lse && i < end * p.heads; i += threads) p.lse[i] = lse;
}

template <typename T>
__device__ void merge_unit(const Job& p, const DecodePartials& partials) {
  const auto [share_size, share_tiles, cursor] = DecodeShare::find(p, blockIdx.y + 1);
  if (share_tiles == 0 || cursor.tile == 0 || !is_sound(p, cursor.sequence)) return;
  const int size = smaller<int64_t>(share_size, kMaxContext);
  const int earlier = ceil_div(cursor.tile, size), first_share = blockIdx.y + 1 - earlier;
  const int pieces = earlier + ceil_div(unit_tiles(p, cursor.sequence) - cursor.tile, size);

  // An item is four dimensions of one row. Its pieces are spread over `lanes` lanes, so that one round of loads does.
  const RowTile tile = cursor.rows(p, blockIdx.x);
  const int columns = p.head_dim / 4, items_each = ceil_div(tile.count * columns, pieces - 1);
  const int begin = (earlier - 1) * items_each, end = min(begin + items_each, tile.count * columns);
  int lanes = 1;
  while (lanes < 32 && lanes * kPiecesAtOnce < pieces) lanes *= 2;
  const int lane = threadIdx.x % lanes;

  for (int round = begin; round < end; round += kThreads / lanes) {
    const int item = round + threadIdx.x / lanes, row = item / columns, dim = item % columns * 4;
    const RowEnd row_end = RowEnd::of(p, tile, min(row, tile.count - 1));
    wait_for_previous_kernel();
    PartialRow sum;
#pragma unroll 1
    for (int first = lane; item < end && first < pieces; first += lanes * kPiecesAtOnce) {
      PartialRow parts[kPiecesAtOnce + 1] = {sum};
#pragma unroll
      for (int i = 0; i < kPiecesAtOnce; ++i) {
        if (const int piece = first + i * lanes; piece < pieces) {
          const int index = partials.index(p, first_share + piece, piece == 0, row);
          const float2 stats = partials.stats[index];
          parts[i + 1] = {{stats.x, stats.y},
                          *reinterpret_cast<const float4*>(partials.values + index * p.head_dim + dim)};
        }
      }
      sum = PartialRow::merge(parts);
    }
    sum.merge_across(lanes);
    if (item < end && lane == 0) sum.write<T>(p, row_end, dim);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 9)
    finish(const __grid_constant__ Job p, const __grid_constant__ DecodePartials partials) {
  let_next_kernel_start();
  const int cta = blockIdx.y * gridDim.x + blockIdx.x, ctas = gridDim.x * gridDim.y;
  const int padding = max(0, min(p.query_offsets[p.batch], p.tokens));
  fill_rows<T>(p, padding, p.tokens, 0, -INFINITY, cta * kThreads + threadIdx.x, ctas * kThreads);

  // From the grid's far end, where a small batch leaves CTAs with nothing to merge.
  for (int b = ctas - 1 - cta; b < p.batch; b += ctas) {
    const Sequence s = read_sequence(p, b);
    if (s.rows == 0 || is_sound(p, s)) continue;
    wait_for_previous_kernel();
    fill_rows<T>(p, s.first_row, s.first_row + s.rows, NAN, NAN, threadIdx.x, kThreads);
  }
  if (!p.batch_invariant) merge_unit<T>(p, partials);

  // What follows must also follow decode.
  if (cta == 0) wait_for_previous_kernel();
}

}  // namespace

void launch_finish(const Job& p, const DecodePartials& partials, void* stream) {
  const auto kernel = p.dtype == FDOPS_FLOAT16 ? finish<half> : finish<nv_bfloat16>;
  launch(kernel, {dim3(p.abreast, p.shares), kThreads}, stream, p, partials);
}

}  // namespace fdops::cuda
