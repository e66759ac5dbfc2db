// Prefill on Hopper: out = softmax(Q K) V on wgmma, with K and V copied by TMA straight from the paged caches.
//
// A persistent CTA takes tiles of 128 packed rows from the queue, and walks each one's keys from the last backwards.
// Its warps have five roles:
//   1 copier     issues one TMA box per block and slab of K and V
//   1 scheduler  takes the next tile from the queue, as late as it can
//   4 stagers    bring in the next tile's Q, normalised and rotated
//   2 porters    store the last tile's result
//   8 consumers  two warpgroups of 64 rows. Each issues the next Q K together with the last P V, and they take turns
//                at it, so that one's softmax hides behind the other's MMAs. That loop runs on across tiles.
// In shared memory a head is cut into slabs of 64 dimensions, each a stack of swizzled 128-byte rows.
#include <cute/arch/copy_sm90.hpp>

#include "cuda/attention/head_slice.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/common/hopper.cuh"

namespace fdops::cuda {
namespace {

constexpr int kRows = kSm90PrefillRows, kStagers = 128, kPorters = 64, kConsumerWarps = 8, kThreads = 512;

constexpr int kShortTileKeys = 512;  // tuned on an H100

template <int kDim>
constexpr int kTileKeys = kDim <= 128 ? 128 : 64;

// A role's place in a ring of buffers.
template <int kSize>
struct Turn {
  unsigned count = 0;
  __device__ int index() const { return count % kSize; }
  __device__ void wait_full(const Barrier (&full)[kSize]) const { full[index()].wait(count / kSize % 2); }
  __device__ void wait_empty(const Barrier (&empty)[kSize]) const { empty[index()].wait(count / kSize % 2 ^ 1); }
};

// A tile of rows, with what the consumers need to know worked out for them. One with no rows ends the work.
struct Task {
  RowTile tile;
  int last_step, first_key;    // a step is named by its first key
  int plain_begin, plain_end;  // the keys that every row sees as they are
};

template <int kDim>
struct Shared {
  static constexpr int kSlabs = kDim / 64, kKeys = kTileKeys<kDim>;
  static constexpr int kQueries = kDim <= 128 ? 2 : 1, kStages = kDim == 64 ? 4 : 2;
  static constexpr int kTasks = 16;  // more than can lie between the copier's and the last one being carried out
  static constexpr int kOutSlabs = smaller(kSlabs, 2);  // a wider result goes in two rounds
  static constexpr int kStageBytes = kSlabs * kKeys * 128;

  char q[kQueries][kSlabs][kRows * 128];
  char k[kStages][kSlabs][kKeys * 128];
  char v[kStages][kSlabs][kKeys * 128];
  char out[kOutSlabs][kRows * 128];
  alignas(16) float q_norm[kDim];
  Task tasks[kTasks];
  Barrier task_full[kTasks], task_begun[kTasks], q_full[kQueries], q_empty[kQueries], out_full[1], out_empty[1];
  Barrier k_full[kStages], k_empty[kStages], v_full[kStages], v_empty[kStages];
  Barrier v_landed;
};

struct CacheMaps {
  CUtensorMap keys, values;
};

__device__ __forceinline__ void arrive_as_warp(const Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// One tile of K or V, as one lane of the copier sees it.
struct Boxes {
  int cache_row;  // negative: out of bounds, for which TMA writes zeros
  // The tile's keys outside [first_live, end_live) share a block with live ones, but may hold anything.
  int first_live, end_live;
};

template <int kDim>
__device__ void copy_keys(const Job& p, const CacheMaps& maps, Shared<kDim>& shared) {
  using S = Shared<kDim>;
  const int lane = threadIdx.x % 32, box_keys = min(p.block_size, S::kKeys), block_shift = __ffs(p.block_size) - 1;
  const int slab = lane % S::kSlabs, box_key = lane / S::kSlabs * box_keys;
  Turn<S::kStages> k_turn, v_turn;
  Turn<1> landing;

  const auto issue = [&](const CUtensorMap& map, char (&to)[S::kSlabs][S::kKeys* 128], Barrier& barrier, int row) {
    if (lane == 0) barrier.arrive_and_expect_tx(S::kStageBytes);
    __syncwarp();
    if (box_key >= S::kKeys) return;
    cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&barrier),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 to[slab] + box_key * 128, 64 * slab, row);
  };

  // A zero weight does not hide NaN, so V's dead rows are zeroed before the consumers hear of it.
  const auto copy_values = [&](const Boxes& boxes) {
    const bool clean = boxes.first_live <= 0 && boxes.end_live >= S::kKeys;
    auto& stage = shared.v[v_turn.index()];
    v_turn.wait_empty(shared.v_empty);
    issue(maps.values, stage, clean ? shared.v_full[v_turn.index()] : shared.v_landed, boxes.cache_row);
    if (!clean) {
      shared.v_landed.wait(landing.count++ % 2);
      for (int key = lane / 8; key < S::kKeys; key += 4) {
        if (boxes.first_live <= key && key < boxes.end_live) continue;
#pragma unroll
        for (auto& rows : stage) reinterpret_cast<uint4*>(rows + key * 128)[lane % 8] = {};
      }
      cutlass::arch::fence_view_async_shared();
      arrive_as_warp(shared.v_full[v_turn.index()]);
    }
    ++v_turn.count;
  };

  // V trails K by one tile, as it does in the consumers.
  Boxes trailing;
  for (Turn<S::kTasks> turn;; ++turn.count) {
    turn.wait_full(shared.task_full);
    const RowTile tile = shared.tasks[turn.index()].tile;
    if (tile.count == 0) break;
    arrive_as_warp(shared.task_begun[turn.index()]);

    const int first = tile.first_key(p) & -box_keys, end = (tile.end_key(p) + box_keys - 1) & -box_keys;
    const int first_live = first < tile.sequence.first_key(p) ? tile.sequence.first_key(p) : 0;
    const int end_live = end > tile.sequence.length ? tile.sequence.length : INT32_MAX;
    for (int tile_key = (end - 1) & -S::kKeys; tile_key + S::kKeys > first; tile_key -= S::kKeys) {
      const int key = tile_key + box_key;
      const bool wanted = box_key < S::kKeys && first <= key && key < end;
      const int block = wanted ? tile.sequence.table(p)[key >> block_shift] : -1;
      k_turn.wait_empty(shared.k_empty);
      const int row = cache_row(p, block, tile.kv_head, key & (p.block_size - 1));
      const Boxes boxes{row < 0 ? -box_keys : row, first_live - tile_key, end_live - tile_key};
      issue(maps.keys, shared.k[k_turn.index()], shared.k_full[k_turn.index()], boxes.cache_row);
      if (k_turn.count++ > 0) copy_values(trailing);
      trailing = boxes;
    }
  }
  if (k_turn.count > 0) copy_values(trailing);
}

template <int kDim>
__device__ void take_tiles(const Job& p, const PrefillQueue& queue, Shared<kDim>& shared) {
  for (Turn<Shared<kDim>::kTasks> turn;; ++turn.count) {
    const RowTile tile = queue.take(p, turn.count);
    const Sequence& s = tile.sequence;
    const int plain_begin = p.softcap > 0 ? INT32_MAX : s.first_key(p, tile.row(p, larger(tile.count - 1, 0)));
    shared.tasks[turn.index()] = {tile, (tile.end_key(p) - 1) & -kTileKeys<kDim>, tile.first_key(p), plain_begin,
                                  s.end_key(p, tile.row(p, 0))};
    shared.task_full[turn.index()].arrive();
    if (tile.count == 0) return;
    // The later a tile is taken, the more evenly the CTAs finish. But a short one gives no time to stage the next.
    const unsigned awaited = turn.count + (tile.end_key(p) - tile.first_key(p) > kShortTileKeys);
    if (awaited > 0) Turn<Shared<kDim>::kTasks>{awaited - 1}.wait_full(shared.task_begun);
  }
}

// One team's rows of a tile of Q. They are neighbours, so mostly of one token, whose angles they share.
template <typename T, int kDim>
struct TeamRows {
  using Slice = HeadSlice<T, kDim>;
  static constexpr int kCount = kRows / (kStagers / Slice::kTeam);
  const Job& p;
  const RowTile& tile;
  char (&q)[kDim / 64][kRows * 128];

  __device__ int begin() const { return threadIdx.x % kStagers / Slice::kTeam * kCount; }
  __device__ uint4* at(int i, int chunk) const {
    return reinterpret_cast<uint4*>(q[chunk / 8] + swizzled<128>(i, chunk % 8));
  }

  // Lane l of a team finds its row l. Rows past the tile's last one repeat that.
  __device__ const T* find() const {
    static_assert(kCount == Slice::kTeam);
    const int i = min(static_cast<int>(threadIdx.x % kStagers), tile.count - 1);
    const T* head = head_of<T>(p.q, tile.sequence.first_row + tile.row(p, i), tile.head(p, i));
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(head + dim));
    return head;
  }

  __device__ void copy(const T* found) const {
    const int lane = threadIdx.x % Slice::kTeam;
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) {
      const auto* from =
          reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found), i, kCount));
      copy_async<16>(shared_address(at(begin() + i, lane)), from + lane);
      copy_async<16>(shared_address(at(begin() + i, lane + Slice::kTeam)), from + lane + Slice::kTeam);
    }
    commit_copies();
  }

  // Waits for the copy, and works in place. `weights` are the norm's, if there is one, times the sign of the scale.
  template <bool kInterleaved>
  __device__ void transform(const float* weights) const {
    Slice slice(p);
    const bool rotates = slice.has_pairs(p);
    const int last = min(begin() + kCount, tile.count);
    int i = begin(), row = tile.row(p, i);
    if (i < last) slice.fetch_angles(p, tile.sequence, row);
    wait_for_copies<0>();
    __syncwarp();
    while (i < last) {
#pragma unroll 1
      for (const int stop = min(++row * p.group.value - tile.first, last); i < stop; ++i) {
        uint4 *low = at(i, slice.chunk[0]), *high = at(i, slice.chunk[1]);
        slice.unpack({{*low, *high}});
        if (__builtin_expect(weights != nullptr, false)) {
          if (p.q_norm.data) slice.normalize(p);
#pragma unroll
          for (int j = 0; j < 16; j += 4) {
            const float4 w = reinterpret_cast<const float4*>(weights)[2 * slice.chunk[j / 8] + j / 4 % 2];
            slice.x[j] *= w.x, slice.x[j + 1] *= w.y, slice.x[j + 2] *= w.z, slice.x[j + 3] *= w.w;
          }
        }
        if (rotates) slice.template rotate<kInterleaved>();
        *low = slice.template pack<T>(0), *high = slice.template pack<T>(1);
      }
      if (i < last) slice.fetch_angles(p, tile.sequence, row);
    }
  }
};

// Stores the finished tiles, in whole 128-byte lines.
template <int kDim>
__device__ void carry_out(const Job& p, Shared<kDim>& shared) {
  using S = Shared<kDim>;
  constexpr int kRowsAtOnce = kPorters / 8, kBatch = 2;
  const int chunk = threadIdx.x % 8;
  Turn<1> out_turn;
  for (Turn<S::kTasks> turn;; ++turn.count) {
    turn.wait_full(shared.task_full);
    const RowTile tile = shared.tasks[turn.index()].tile;
    if (tile.count == 0) return;
    for (int first_slab = 0; first_slab < S::kSlabs; first_slab += S::kOutSlabs, ++out_turn.count) {
      out_turn.wait_full(shared.out_full);
#pragma unroll 1
      for (int first = threadIdx.x % kPorters / 8; first < tile.count; first += kBatch * kRowsAtOnce) {
        uint4 bits[kBatch][S::kOutSlabs];
#pragma unroll
        for (int i = 0; i < kBatch * S::kOutSlabs; ++i) {
          const char* from = shared.out[i % S::kOutSlabs] + swizzled<128>(first, chunk);
          bits[i / S::kOutSlabs][i % S::kOutSlabs] =
              *reinterpret_cast<const uint4*>(from + i / S::kOutSlabs * kRowsAtOnce * 128);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int row = first + i * kRowsAtOnce;
          uint4* to = static_cast<uint4*>(p.out) + int64_t{tile.output(p, row)} * (kDim / 8) + 8 * first_slab + chunk;
#pragma unroll
          for (int slab = 0; slab < S::kOutSlabs; ++slab) {
            if (row < tile.count) __stcs(to + 8 * slab, bits[i][slab]);
          }
        }
      }
      arrive_as_warp(shared.out_empty[0]);
    }
  }
}

template <typename T, int kDim>
__device__ void stage_queries(const Job& p, Shared<kDim>& shared) {
  using S = Shared<kDim>;
  for (int dim = threadIdx.x % kStagers; dim < kDim; dim += kStagers) {
    shared.q_norm[dim] = scale_sign(p) * (p.q_norm.data ? norm_weight<T>(p.q_norm, dim) : 1);
  }
  cutlass::arch::NamedBarrier::sync(kStagers, 2);
  const float* weights = p.q_norm.data || p.scale <= 0 ? shared.q_norm : nullptr;

  for (Turn<S::kQueries> turn;; ++turn.count) {
    const Turn<S::kTasks> task_turn{turn.count};
    task_turn.wait_full(shared.task_full);
    const TeamRows<T, kDim> rows{p, shared.tasks[task_turn.index()].tile, shared.q[turn.index()]};
    const bool ends = rows.tile.count == 0;
    const T* found = ends ? nullptr : rows.find();
    turn.wait_empty(shared.q_empty);
    if (!ends) {
      rows.copy(found);
      p.rope.interleaved ? rows.template transform<true>(weights) : rows.template transform<false>(weights);
      cutlass::arch::fence_view_async_shared();
    }
    arrive_as_warp(shared.q_full[turn.index()]);
    if (ends) return;
  }
}

// CuTe's instruction for a 64 x kN x 16 step: of Q K from shared memory, or of P V with P in registers.
template <typename T, int kN>
struct Mma;
#define FDOPS_MMA(T, TYPES, N)                                                                \
  template <>                                                                                 \
  struct Mma<T, N> {                                                                          \
    static constexpr auto kK = cute::SM90::GMMA::Major::K, kMN = cute::SM90::GMMA::Major::MN; \
    using Scores = cute::SM90::GMMA::MMA_64x##N##x16_F32##TYPES##_SS<kK, kK>;                 \
    using Values = cute::SM90::GMMA::MMA_64x##N##x16_F32##TYPES##_RS<kK, kMN>;                \
  }
FDOPS_MMA(half, F16F16, 64);
FDOPS_MMA(half, F16F16, 128);
FDOPS_MMA(nv_bfloat16, BF16BF16, 64);
FDOPS_MMA(nv_bfloat16, BF16BF16, 128);
#undef FDOPS_MMA

template <typename T, int kDim>
class Consumer {
  using S = Shared<kDim>;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kN = smaller(kDim, 128);  // ptxas takes no instruction wider than a thread's registers at launch

 public:
  __device__ Consumer(const Job& p, S& shared)
      : p_(p), shared_(shared), scale_(p), warp_(__shfl_sync(kAllLanes, threadIdx.x / 32 - 8, 0)) {
    set_to_zero(values_), set_to_zero(weights_);
  }

  __device__ __forceinline__ void run() {
    // Named barrier w lets warpgroup w issue its MMAs.
    if (warp_ >= 4) NamedBarrier::arrive(32 * kConsumerWarps, 0);
    for (bool new_tile = true; full_step(new_tile);) {
      while (step_ - S::kKeys >= plain_begin_ && step_ <= plain_end_) step_ -= S::kKeys, plain_step();
      new_tile = step_ <= first_key_;
      step_ -= S::kKeys;
      q_turn_.count += new_tile;
    }
  }

 private:
  // A step that may mask its keys, and may begin a tile and end the one before. Returns false when the work is done.
  __device__ __forceinline__ bool full_step(bool new_tile) {
    const Task& task = shared_.tasks[q_turn_.count % S::kTasks];
    if (new_tile) q_turn_.wait_full(shared_.q_full);
    const bool has_keys = task.tile.count > 0, has_values = k_turn_.count > 0;
    issue(has_keys, has_values);

    float factors[2] = {};
    if (new_tile && has_values) end_softmax(factors);
    if (new_tile && has_keys) {
      softmax_ = {};
      visible_.set(p_, task.tile, 16 * warp_);
      step_ = task.last_step, first_key_ = task.first_key, plain_begin_ = task.plain_begin, plain_end_ = task.plain_end;
    }
    await_scores(has_keys);
    if (has_keys) {
      scale_.cap(scores_);
      visible_.mask(scores_, step_);
      softmax_.update(scores_, scale_);
    }
    await_values(has_values);
    pack_weights<T>(weights_, scores_);
    if (!new_tile) softmax_.correct(values_);
    if (new_tile && has_values) hand_over(factors);
    accumulates_ = !new_tile;
    return has_keys;
  }

  // A step whose keys every row sees.
  __device__ __forceinline__ void plain_step() {
    issue(true, true);
    accumulates_ = true;
    await_scores(true);
    await_values(true);
    if (softmax_.template try_update<T>(weights_, scores_, scale_)) return;
    softmax_.update(scores_, scale_);
    pack_weights<T>(weights_, scores_);
    softmax_.correct(values_);
  }

  // A step multiplies this Q K and the last step's P V. So the first P V and the last Q K are of nothing, and unused.
  __device__ __forceinline__ void issue(bool has_keys, bool has_values) {
    const int warpgroup = warp_ / 4;
    const uint64_t q =
        advance_descriptor(wgmma_descriptor(shared_.q), q_turn_.index() * sizeof shared_.q[0] + warpgroup * 64 * 128);
    const uint64_t k = advance_descriptor(wgmma_descriptor(shared_.k), k_turn_.index() * S::kStageBytes);
    const uint64_t v =
        advance_descriptor(wgmma_descriptor(shared_.v, S::kKeys * 128), v_turn_.index() * S::kStageBytes);
    if (has_keys) k_turn_.wait_full(shared_.k_full);
    NamedBarrier::sync(32 * kConsumerWarps, warpgroup);
    pin_registers(values_), pin_registers(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      wgmma<typename Mma<T, S::kKeys>::Scores>(scores_, i > 0, advance_descriptor(q, i / 4 * kRows * 128 + i % 4 * 32),
                                               advance_descriptor(k, i / 4 * S::kKeys * 128 + i % 4 * 32));
    }
    cute::warpgroup_commit_batch();
    if (has_values) v_turn_.wait_full(shared_.v_full);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) {
      const uint32_t* a = weights_ + 4 * i;
#pragma unroll
      for (int dim = 0; dim < kDim; dim += kN) {
        wgmma<typename Mma<T, kN>::Values>(reinterpret_cast<float (&)[kN / 2]>(values_[dim / 2]), i > 0 || accumulates_,
                                           a[0], a[1], a[2], a[3],
                                           advance_descriptor(v, (dim / 64 * S::kKeys + 16 * i) * 128));
      }
    }
    cute::warpgroup_commit_batch();
    if (has_keys || warpgroup == 0) NamedBarrier::arrive(32 * kConsumerWarps, 1 - warpgroup);
  }

  __device__ __forceinline__ void await_scores(bool has_keys) {
    cute::warpgroup_wait<1>();
    pin_registers(scores_);
    if (has_keys && threadIdx.x % 32 == 0) shared_.k_empty[k_turn_.index()].arrive();
    if (has_keys && threadIdx.x % 32 == 0 && step_ <= first_key_) shared_.q_empty[q_turn_.index()].arrive();
    ++k_turn_.count;
  }

  __device__ __forceinline__ void await_values(bool has_values) {
    cute::warpgroup_wait<0>();
    pin_registers(values_), pin_registers(weights_);
    if (has_values && threadIdx.x % 32 == 0) shared_.v_empty[v_turn_.index()].arrive();
    v_turn_.count += has_values;
  }

  // Finds the factors that turn the last tile's values into its result.
  __device__ __forceinline__ void end_softmax(float (&factors)[2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowStats stats = softmax_.total(r);
      factors[r] = __fdividef(1, stats.sum);
      if (p_.sinks || p_.lse) {
        const RowTile& tile = shared_.tasks[(q_turn_.count - 1) % S::kTasks].tile;
        const int row = 16 * warp_ + lane / 4 + 8 * r;
        if (row < tile.count) factors[r] = RowEnd::of(p_, tile, row).finish(p_, stats, lane % 4 == 0);
      }
    }
  }

  // Leaves that result in shared memory for the porters.
  __device__ __forceinline__ void hand_over(const float (&factor)[2]) {
    const unsigned lane = threadIdx.x % 32, task = q_turn_.count - 1;
    constexpr int kRounds = S::kSlabs / S::kOutSlabs;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Turn<1>{task * kRounds + round}.wait_empty(shared_.out_empty);
#pragma unroll
      for (int chunk = 0; chunk < 8 * S::kOutSlabs; chunk += 2) {
        const auto pair = [&, v = values_ + 4 * (8 * S::kOutSlabs * round + chunk)](int i) {
          return pack_pair<T>(v[2 * i] * factor[i % 2], v[2 * i + 1] * factor[i % 2]);
        };
        char* row =
            shared_.out[chunk / 8] + advance_chunks(swizzled<128>(16 * warp_ + lane % 16, lane / 16), chunk % 8);
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), *reinterpret_cast<cute::uint128_t*>(row));
      }
      arrive_as_warp(shared_.out_full[0]);
    }
  }

  const Job& p_;
  S& shared_;
  const ScoreScale scale_;
  const int warp_;
  float values_[kDim / 2], scores_[S::kKeys / 2];
  uint32_t weights_[S::kKeys / 4];
  bool accumulates_ = false;
  int step_ = 0, first_key_ = 0, plain_begin_ = 0, plain_end_ = 0;
  Softmax softmax_;
  VisibleKeys visible_;
  Turn<S::kQueries> q_turn_;
  Turn<S::kStages> k_turn_, v_turn_;
};

template <typename T, int kDim, bool kPlain>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_sm90(const __grid_constant__ Job job, const __grid_constant__ PrefillQueue queue,
                 const __grid_constant__ CacheMaps maps) {
  const Job p = job.knowing<kPlain>();
  extern __shared__ __align__(1024) char memory[];
  using S = Shared<kDim>;
  S& shared = *reinterpret_cast<S*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&maps.keys), cute::prefetch_tma_descriptor(&maps.values);
    for (int i = 0; i < S::kTasks; ++i) shared.task_full[i].init(1), shared.task_begun[i].init(1);
    for (int i = 0; i < S::kQueries; ++i) shared.q_full[i].init(kStagers / 32), shared.q_empty[i].init(kConsumerWarps);
    for (int i = 0; i < S::kStages; ++i) {
      shared.k_full[i].init(1), shared.k_empty[i].init(kConsumerWarps);
      shared.v_full[i].init(1), shared.v_empty[i].init(kConsumerWarps);
    }
    shared.out_full[0].init(kConsumerWarps), shared.out_empty[0].init(kPorters / 32);
    shared.v_landed.init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  constexpr int kConsumerRegisters = kPlain && kDim <= 128 ? 200 : 208;
  if (threadIdx.x < 128) {
    cutlass::arch::warpgroup_reg_dealloc<512 - 64 - 2 * kConsumerRegisters>();
    if (threadIdx.x < 32) copy_keys(p, maps, shared);
    if (threadIdx.x == 32) take_tiles(p, queue, shared);
    if (threadIdx.x >= 128 - kPorters) carry_out(p, shared);
  } else if (threadIdx.x < 256) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    stage_queries<T>(p, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<T, kDim>(p, shared).run();
  }
}

}  // namespace

void launch_prefill_sm90(const Job& p, const PrefillQueue& queue, void* stream) {
  with_config(p, [&](auto config) {
    using C = decltype(config);
    const auto describe = [&](const void* cache) {
      const cuuint64_t rows = p.blocks * p.kv_heads * p.block_size;
      const cuuint32_t box_keys = smaller(p.block_size, kTileKeys<C::kDim>);
      return tensor_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT16, cache, {C::kDim, rows}, {2 * C::kDim}, {64, box_keys});
    };
    launch(prefill_sm90<typename C::T, C::kDim, C::kPlain>,
           {dim3(device_info().sms), kThreads, sizeof(Shared<C::kDim>)}, stream, p, queue,
           CacheMaps{describe(p.key_cache), describe(p.value_cache)});
  });
}

}  // namespace fdops::cuda
