// Absorbed attention on wgmma: latents = softmax(Q C) C, where C is the cache. Each tile of it is copied once.
//
// A persistent CTA takes pieces of up to 64 packed rows from the schedule, and walks their keys 64 at a time. One
// warpgroup, the scorer, keeps Q in registers and turns each tile into weights. They replace the tile's rotated part,
// which nothing needs any more. Two more warpgroups, the accumulators, each hold half of the 64 x 512 sums, and refill
// the ring of ring_sm90.cuh. The tensor cores take the two products in turn, so that the softmax is hidden:
//
//   scorer:        | Q K of tile 1 | softmax of tile 1 | Q K of tile 2 | softmax of tile 2 |
//   accumulators:                  | P V of tile 0     | copy tile 3   | P V of tile 1     | copy tile 4
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "ops/latent_attention/cuda/absorbed.cuh"
#include "ops/latent_attention/cuda/ring_sm90.cuh"

namespace fdops::cuda::mla {
namespace {

constexpr int kThreads = 384;
constexpr int kHalfDims = kMaxLatent / 2;
constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;
// ptxas keeps wgmma's operands out of the first 24 registers and the last two. So of the steps of 16 dimensions that
// make up the queries' latent part, the last finds no room beside the scores.
constexpr int kStepsInRegisters = kMaxLatent / 16 - 1;

struct Shared {
  Ring ring;
  union {
    uint4 last_query_step[kGroups][2][8];  // by group, half of the step, and row: wgmma's layout with no swizzle
    RowStats stats[kSize];                 // from the end of a piece until the next one's queries have landed
  };
  float corrections[kStages][kSize];
  Piece pieces[2];  // the scorer finds each while the one before is served
  PrefillSchedule<HopperAbsorbedTiling, true> schedule;

  __device__ Piece& piece(unsigned number) { return pieces[number % 2]; }
};
static_assert(sizeof(Shared) <= 227 << 10);

template <typename T>
struct Mma {
  using E = std::conditional_t<std::is_same_v<T, half>, cute::half_t, cute::bfloat16_t>;
  using Major = cute::SM90::GMMA::Major;
  template <int kColumns>
  using Shape = cute::Shape<cute::Int<kSize>, cute::Int<kColumns>, cute::_16>;

  using ScoresFromRegisters = decltype(cute::SM90::GMMA::rs_op_selector<E, E, float, Shape<kSize>>());
  using Scores = decltype(cute::SM90::GMMA::ss_op_selector<E, E, float, Shape<kSize>>());
  using Values = decltype(cute::SM90::GMMA::ss_op_selector<E, E, float, Shape<kHalfDims>, Major::K, Major::MN>());
};

// All meet once the scorer has left a piece's stats and has found the next piece.
__device__ __forceinline__ void meet_between_pieces() { meet<1, kThreads>(); }
__device__ __forceinline__ void meet_in_scorer() { meet<2, 128>(); }
__device__ __forceinline__ void meet_in_accumulators() { meet<3, 256>(); }
// They meet again once the accumulators have read the stats, whose place the next queries take.
__device__ __forceinline__ void meet_after_stats() { meet<4, kThreads>(); }

// The lanes that write corrections arrive for themselves, besides their warp, since racecheck does not follow a write
// through another lane's arrival. Check any change here for spills: some make the kernel a third slower.
__device__ __forceinline__ void arrive_as_writers(const Barrier& barrier) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               :
               : "r"(shared_address(&barrier)), "r"(threadIdx.x % 4)
               : "memory");
}

__device__ __forceinline__ int warps_first_row() { return threadIdx.x / 32 % 4 * 16; }
__device__ __forceinline__ int lanes_row(int r) { return warps_first_row() + threadIdx.x % 32 / 4 + 8 * r; }

// The queries of a piece, as wgmma's left operands.
class Queries {
 public:
  // Takes their latent part out of the ring.
  __device__ Queries(const Tile& tile, Shared& shared) {
    const uint32_t offset = Tile::matrix_offset(warps_first_row());
    const auto lanes_chunk = [&](int step) { return tile.groups[0][step / 4] + advance_chunks(offset, step % 4 * 2); };
    const int row = warps_first_row() + threadIdx.x % 16;
    shared.last_query_step[row / 8][threadIdx.x % 32 / 16][row % 8] =
        *reinterpret_cast<const uint4*>(lanes_chunk(kStepsInRegisters));
    cutlass::arch::fence_view_async_shared();
#pragma unroll
    for (int step = 0; step < kStepsInRegisters; ++step) load_matrices(steps_[step], shared_address(lanes_chunk(step)));
    meet_in_scorer();
  }

  // Issues scores = Q K, as one group.
  template <typename T>
  __device__ __forceinline__ void multiply(float (&scores)[kSize / 2], const Shared& shared, int stage) const {
    const uint64_t tile = shared.ring.tiles[stage].descriptor();
    const auto keys = [&](int step) { return advance_descriptor(tile, step / 4 * sizeof(Slab) + step % 4 * 32); };
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStepsInRegisters; ++step) {
      const uint32_t* q = steps_[step];
      wgmma<typename Mma<T>::ScoresFromRegisters>(scores, step > 0, q[0], q[1], q[2], q[3], keys(step));
    }
    const auto& last = shared.last_query_step;
    const uint64_t last_step = without_swizzle(wgmma_descriptor(last, sizeof last[0][0], sizeof last[0]));
    wgmma<typename Mma<T>::Scores>(scores, true, last_step, keys(kStepsInRegisters));
    const uint64_t ropes = wgmma_descriptor(shared.ring.query_ropes);
#pragma unroll
    for (int step = 0; step < kMaxRope / 16; ++step) {
      wgmma<typename Mma<T>::Scores>(scores, true, advance_descriptor(ropes, 32 * step), keys(kMaxLatent / 16 + step));
    }
    cute::warpgroup_commit_batch();
  }

 private:
  __device__ static uint64_t without_swizzle(uint64_t descriptor) { return descriptor << 2 >> 2; }

  uint32_t steps_[kStepsInRegisters][4];
};

__device__ __forceinline__ void store_weights(Tile& tile, const uint32_t (&weights)[kSize / 4]) {
  const uint32_t offset = Tile::matrix_offset(warps_first_row());
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i) {
    auto* to = reinterpret_cast<cute::uint128_t*>(tile.groups[0][kRopeSlab] + advance_chunks(offset, 2 * i));
    cute::SM90_U32x4_STSM_N::copy(weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3], *to);
  }
}

// The group in which the keys end also has unused slots of the cache. NaN in those would survive a weight of zero.
__device__ __forceinline__ void clear_unused_values(Tile& tile, int keys) {
  if (keys >= kSize || keys % 8 == 0) return;
  auto* chunks = reinterpret_cast<uint4*>(tile.groups[keys / 8][threadIdx.x / 16]);
#pragma unroll 1
  for (int i = keys % 8 * 8 + threadIdx.x % 16; i < sizeof(Slab) / 16; i += 16) chunks[i] = {};
}

template <typename T, typename Cache>
__device__ __forceinline__ void score_piece(const Job& p, const Piece& piece, Shared& shared, Cursor& turn) {
  Ring& ring = shared.ring;
  const int end_key = uniform(piece.end_key);
  WarpSoftmax softmax(p, piece.tile, warps_first_row());
  ring.ready<Cache>(turn.stage).wait(turn.phase);
  arrive_as_writers(ring.scored[turn.stage]);  // the queries' turn has no corrections
  const Queries queries(ring.tiles[turn.stage], shared);

#pragma unroll 1
  for (int key = uniform(piece.first_key); key < end_key; key += kSize) {
    // The turn before is handed over once this one's Q K is issued, so that its P V runs beside the softmax rather than
    // delaying Q K. If these keys are late, it is handed over at once, which frees a stage sooner.
    const Barrier& turn_before = ring.scored[turn.stage];
    turn.advance(kStages);
    const bool is_late = !__all_sync(kAllLanes, ring.ready<Cache>(turn.stage).test_wait(turn.phase));
    if (is_late) {
      arrive_as_warp(turn_before);
      ring.ready<Cache>(turn.stage).wait(turn.phase);
    }
    float scores[kSize / 2];
    queries.multiply<T>(scores, shared, turn.stage);
    if (!is_late) arrive_as_warp(turn_before);
    cute::warpgroup_wait<0>();
    pin_registers(scores);

    uint32_t weights[kSize / 4];
    softmax.weigh<T>(weights, scores, key);
    meet_in_scorer();  // every warp's Q K has read the tile
    store_weights(ring.tiles[turn.stage], weights);
    clear_unused_values(ring.tiles[turn.stage], end_key - key);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float correction = softmax.raised ? softmax.correction[r] : 1;
      if (threadIdx.x % 4 == 0) shared.corrections[turn.stage][lanes_row(r)] = correction;
    }
    arrive_as_writers(ring.scored[turn.stage]);
    cutlass::arch::fence_view_async_shared();
  }
  arrive_as_warp(ring.scored[turn.stage]);
  turn.advance(kStages);

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowStats stats = softmax.total(r);
    if (threadIdx.x % 4 == 0) shared.stats[lanes_row(r)] = stats;
  }
}

// Takes the first piece and the schedule from the planner. Called by one warp.
__device__ __forceinline__ void take_handover(const Job& p, Shared& shared) {
  const auto& handover = Handover<HopperAbsorbedTiling>::of(p, blockIdx.x);
  prefetch_lists(p);
  if (!WarpLists::is_leader()) return;
  shared.piece(0) = handover.piece;
  shared.schedule = handover.schedule;
  WarpLists::clear_cuts(p);
  if (handover.cut_list >= 0) WarpLists::note_cut(p, handover.cut_list, handover.cut);
}

// The first warp finds each piece while the queries of the one before are on their way.
template <typename T, typename Cache>
__device__ __forceinline__ void run_scorer(const Job& p, Shared& shared, int warp) {
  Cursor turn;
  for (unsigned next = 0;; ++next) {
    if (warp == 0 && next == 0) {
      take_handover(p, shared);
    } else if (warp == 0) {
      if (next == 1 && WarpLists::is_leader() && shared.schedule.has_noted_cuts()) let_finish_start();
      take_piece(p, /*is_first=*/false, shared.schedule, shared.piece(next));
    }
    __syncwarp();
    if (next > 0) score_piece<T, Cache>(p, shared.piece(next - 1), shared, turn);
    meet_in_scorer();  // without which racecheck reports the stats
    meet_between_pieces();
    if (next > 0) meet_after_stats();
    if (uniform(shared.piece(next).tile.count) == 0) return;
  }
}

// sums = sums * corrections + P V, for the half of the latent from `first_dim` on.
template <typename T>
__device__ __forceinline__ void accumulate(float (&sums)[kHalfDims / 2], const Shared& shared, int stage,
                                           int first_dim) {
  Softmax scorers;
  scorers.correction[0] = shared.corrections[stage][lanes_row(0)];
  scorers.correction[1] = shared.corrections[stage][lanes_row(1)];
  scorers.raised = __any_sync(kAllLanes, scorers.correction[0] != 1 || scorers.correction[1] != 1);
  scorers.correct(sums);

  const uint64_t tile = shared.ring.tiles[stage].descriptor();
  const uint64_t values = advance_descriptor(tile, first_dim / 64 * sizeof(Slab));
  pin_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i) {
    wgmma<typename Mma<T>::Values>(sums, true, advance_descriptor(tile, kRopeSlab * sizeof(Slab) + 32 * i),
                                   advance_descriptor(values, 2 * i * sizeof(Group)));
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  pin_registers(sums);
}

// `warp` counts from the accumulators' first.
template <typename T, typename Cache>
__device__ __forceinline__ void run_accumulator(const Job& p, const TileMaps& maps, const NextWeights& next_weights,
                                                Shared& shared, int warp) {
  const int first_dim = warp / 4 * kHalfDims;
  GroupCopier<T, Cache> copier(p, maps, shared.ring, warp);
  Cursor turn;
  meet_between_pieces();
  copier.start(shared.piece(0), turn);

  for (unsigned number = 0; uniform(shared.piece(number).tile.count) > 0; ++number) {
    const Piece& piece = shared.piece(number);
    const int first_key = uniform(piece.first_key);
    const int end_key = uniform(piece.end_key);
    float sums[kHalfDims / 2];
    set_to_zero(sums);
    copier.widen(turn, /*holds_keys=*/false);

    // The queries' turn counts as the step before the first.
#pragma unroll 1
    for (int key = first_key - kSize; key < end_key; key += kSize) {
      Cursor next_turn = turn;
      next_turn.advance(kStages);
      if (key + kSize < end_key) copier.widen(next_turn, /*holds_keys=*/true);
      shared.ring.scored[turn.stage].wait(turn.phase);
      if (key >= first_key) {
        accumulate<T>(sums, shared, turn.stage, first_dim);
        meet_in_accumulators();  // every warp's P V has read the tile
      }
      copier.copy_keys(piece, key + kStages * kSize, turn.stage);
      turn = next_turn;
    }

    // The results are stored while the next piece's first copies are under way, so all that those take is read first.
    const Piece ended = piece;
    meet_between_pieces();
    const RowStats stats[] = {shared.stats[lanes_row(0)], shared.stats[lanes_row(1)]};
    meet_after_stats();
    copier.start(shared.piece(number + 1), turn);
    store_rows<T>(p, ended, warps_first_row(), stats, first_dim, sums);
  }
  next_weights.prefetch(p.heads, blockIdx.x, gridDim.x, warp);
}

template <typename T, typename Cache>
__global__ void __launch_bounds__(kThreads, 1)
    absorbed_sm90(const __grid_constant__ Job job, const __grid_constant__ TileMaps maps,
                  const NextWeights next_weights) {
  const Job p = specialized<Variant::kLatent>(job);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.ring.init();
  } else if (threadIdx.x == 32) {
    for (const RowMaps* rows : {&maps.queries, &maps.keys}) {
      cute::prefetch_tma_descriptor(&rows->latents);
      cute::prefetch_tma_descriptor(&rows->ropes);
    }
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_alloc<kScorerRegisters>();
    wait_for_previous_kernel();
    run_scorer<T, Cache>(p, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kAccumulatorRegisters>();
    wait_for_previous_kernel();
    run_accumulator<T, Cache>(p, maps, next_weights, shared, warp - 4);
  }
}

// FP8 is not swizzled until it is widened. Strides count elements.
template <typename Element>
RowMaps describe_rows(const LatentJob& call, cuuint64_t rows, const Element* latents, int latent_stride,
                      const Element* ropes, int rope_stride) {
  constexpr cuuint64_t kBytes = sizeof(Element);
  const auto type = kBytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = kBytes == 1 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;
  const auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;  // rows are no multiple of 256 bytes
  return {
      tensor_map<3>(type, latents, {64, rows, cuuint64_t(call.latent / 64)}, {latent_stride * kBytes, 64 * kBytes},
                    {64, 8, kLatentSlabs}, swizzle, promotion),
      tensor_map<2>(type, ropes, {cuuint64_t(call.rope), rows}, {rope_stride * kBytes}, {64, 8}, swizzle, promotion)};
}

}  // namespace

void launch_absorbed_sm90(const LatentJob& call, const NextWeights& value_weights, const Context& context) {
  const Job& p = call.job;
  with_latent_types(p, [&](auto activation, auto stored) {
    const auto* cache = static_cast<const decltype(stored)*>(p.key_cache);
    const TileMaps maps{
        describe_rows(call, p.tokens * p.heads, call.absorbed.latents, call.latent, call.absorbed.ropes, call.rope),
        describe_rows(call, p.blocks * p.block_size, cache, p.head_dim, cache + call.latent, p.head_dim)};
    launch(absorbed_sm90<decltype(activation), decltype(stored)>,
           {dim3(p.prefill_line.shares), kThreads, sizeof(Shared)}, context, p, maps, value_weights);
  });
}

}  // namespace fdops::cuda::mla
