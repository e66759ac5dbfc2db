// Portable prefill on mma.sync and cp.async, for any head size, block size and cache dtype.
//
// Persistent CTAs take pieces from the schedule. Four warps split a tile's rows and walk its keys together.
#include "ops/attention/cuda/key_stream.cuh"
#include "ops/attention/cuda/results.cuh"
#include "ops/attention/cuda/warp_attention.cuh"
#include "ops/attention/cuda/warp_lists.cuh"

namespace fdops::cuda {
namespace {

constexpr int kThreads = 128;

template <typename C>
struct Shared {
  using Schedule = PrefillSchedule<PortableTiling<C::kDim>, /*kDecodes=*/C::kDense>;
  static constexpr int kRows = PortableTiling<C::kDim>::kSize;

  char ring[KeyStream<C>::kBytes];
  char q[kRows * 2 * C::kDim];
  float q_factors[kRows];
  Piece piece;
  Schedule schedule;  // here, since attending leaves it no registers
};

template <typename C>
__device__ void serve(const Job& p, Shared<C>& shared) {
  using T = typename C::T;
  constexpr int kRowTiles = Shared<C>::kRows / 64;
  const Piece& piece = shared.piece;
  const RowTile& tile = piece.tile;
  QueryStager<C> queries(p, tile, threadIdx.x, kThreads);
  KeyStream<C, Eviction::kNormal> stream(p, tile, piece.first_key, piece.end_key, shared.ring);
  queries.stage(shared.q, shared.q_factors);

  WarpAttention<C, kRowTiles, KeyStream<C>::kKeys> attention(p, tile, threadIdx.x / 32 * 16 * kRowTiles);
  const uint32_t ring = shared_address(shared.ring);
  const auto meet = [](int) { __syncthreads(); };
  for (; !stream.done(); stream.next_tile()) {
    attention.weigh(shared_address(shared.q), shared.q_factors, ring + stream.keys(meet), stream.tile_key());
    attention.accumulate(ring + stream.values(meet));
  }

#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int m = i / 2;
    const int r = i % 2;
    const int row = attention.row(m, r);
    const RowStats stats = attention.softmax[m].total(r);
    if (row >= tile.count) continue;
    if (piece.slot == kToOutput) {
      const RowEnd end = RowEnd::of(p, tile, row);
      const float factor = end.finish(p, stats, threadIdx.x % 4 == 0);
      T* out = static_cast<T*>(p.out) + int64_t{end.output} * p.value_dim;
      attention.for_each_pair(m, r, [&](int dim, float a, float b) {
        if (dim < p.value_dim) *reinterpret_cast<uint32_t*>(out + dim) = pack_pair<T>(a * factor, b * factor);
      });
    } else {
      if (threadIdx.x % 4 == 0) p.partial_stats[piece.slot + row] = stats;
      float* values = p.partial_values + int64_t{piece.slot + row} * p.value_dim;
      attention.for_each_pair(m, r, [&](int dim, float a, float b) {
        if (dim < p.value_dim) *reinterpret_cast<float2*>(values + dim) = {a, b};
      });
    }
  }
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 2) prefill_sm80(const __grid_constant__ Job job) {
  const Job p = specialized<C::kVariant>(job);
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  serve_pieces(p, shared.schedule, shared.piece, [&] { serve(p, shared); });
}

template <typename Run>
void with_paged_or_dense_config(const Job& p, Run run) {
  if (p.paged) return with_config(p, run);
  with_activation(p.dtype, [&](auto activation) {
    using T = decltype(activation);
    with_padded_dim(p, [&](auto dim) { run(Config<T, T, decltype(dim)::value, Variant::kDense>{}); });
  });
}

}  // namespace

int prefill_sm80_ctas(const Job& p, const Card& card) {
  int ctas = 0;
  with_paged_or_dense_config(p, [&](auto config) {
    using C = decltype(config);
    ctas = resident_ctas(prefill_sm80<C>, kThreads, sizeof(Shared<C>), card);
  });
  return ctas;
}

void launch_prefill_sm80(const Job& p, const Context& context) {
  with_paged_or_dense_config(p, [&](auto config) {
    using C = decltype(config);
    launch(prefill_sm80<C>, {dim3(p.prefill_line.shares), kThreads, sizeof(Shared<C>)}, context, p);
  });
}

}  // namespace fdops::cuda
