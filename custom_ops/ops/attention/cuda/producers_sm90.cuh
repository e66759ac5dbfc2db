// The warps of Hopper's prefill that take pieces from the schedule and bring in their K and V.
#pragma once

#include "backends/cuda/widen.cuh"
#include "ops/attention/cuda/pipeline_sm90.cuh"
#include "ops/attention/cuda/warp_lists.cuh"

namespace fdops::cuda::hopper {

// The later a piece is taken, the more evenly the CTAs finish. Taking it and staging its Q last about as long as these
// keys do, on an H100. So it is taken when this many of the last piece's are left to copy.
constexpr int kLeadKeys = 512;

// A small tile leaves the second warpgroup idle, and takes its steps sooner. But the last tile of a chunk would then
// run ahead of the others, and they would not find its keys in the L2 cache.
__device__ __forceinline__ int busy_rows(const Job& p, const RowTile& tile) {
  const bool keeps_pace = (tile.first > 0) & comes_by_head<HopperTiling>(p, tile.sequence);
  return keeps_pace ? kRows : round_up<unsigned>(tile.count, 64);
}

template <typename C>
__device__ void publish_tasks(const Job& p, Shared<C>& shared) {
  wait_for_previous_kernel();  // for all the CTA, since all its work follows from the tasks
  const auto& handover = Handover<HopperTiling>::of(p, blockIdx.x);
  Piece piece = handover.piece;
  auto schedule = handover.schedule;
  WarpLists lists;
  lists.clear_cuts(p);
  prefetch_lists(p);  // now, since a load would soon queue behind the copies of K and V

#pragma unroll 1
  for (unsigned turn = 0;; ++turn) {
    const RowTile& tile = piece.tile;
    if (WarpLists::is_leader()) {
      const int plain_begin = tile.sequence.first_key(p, tile.row(p, larger(tile.count - 1, 0)));
      const int plain_end = tile.sequence.end_key(p, tile.row(p, 0));
      shared.tasks[turn % kTasks] = {piece, (piece.end_key - 1) & -C::kKeys, plain_begin, plain_end,
                                     busy_rows(p, tile)};
      shared.task_ring.full(turn).arrive();
    }
    if (tile.count == 0) break;

    // A short piece gives too little time, so then the one before counts.
    const unsigned awaited = turn + (piece.end_key - piece.first_key > kLeadKeys);
    if (awaited > 0) shared.task_ring.wait_empty(awaited - 1 + kTasks);
    piece = schedule.next(p, lists);
  }

  if (handover.cut_list >= 0) lists.note_cut(p, handover.cut_list, handover.cut);
  if (WarpLists::is_leader()) let_finish_start();
}

// Calls visit(task, key, turn) with the first key of each stage of each task, which come from the last keys backwards.
template <typename C, typename Visit>
__device__ __forceinline__ void for_each_stage(Shared<C>& shared, bool reports_progress, Visit visit) {
  unsigned turn = 0;
#pragma unroll 1
  for (unsigned task_turn = 0;; ++task_turn) {
    shared.task_ring.wait_full(task_turn);
    const Task& task = shared.task(task_turn);
    if (task.tile.count == 0) return;
    const int first_stage = task.first_key & -C::kKeys;
    const int report_at = reports_progress ? min(task.last_stage, first_stage + kLeadKeys) : -1;
#pragma unroll 1
    for (int key = task.last_stage; key >= first_stage; key -= C::kKeys) {
      if (key == report_at) arrive_as_warp(shared.task_ring.empty(task_turn));
      visit(task, key, turn++);
    }
  }
}

// Calls use(kK or kV, turn, note) for each stage, where V trails K by one stage, as it does in the consumers.
// take_note(task, key) is called once for both.
template <typename C, typename TakeNote, typename Use>
__device__ __forceinline__ void for_each_stage_of_both(Shared<C>& shared, bool reports_progress, TakeNote take_note,
                                                       Use use) {
  unsigned turns = 0;
  decltype(take_note(shared.task(0), 0)) trailing{};
  for_each_stage(shared, reports_progress, [&](const Task& task, int key, unsigned turn) {
    const auto note = take_note(task, key);
#pragma unroll 1
    for (int which = kK; which <= (turn > 0 ? kV : kK); ++which)
      use(which, turn - which, which == kK ? note : trailing);
    trailing = note;
    turns = turn + 1;
  });
  if (turns > 0) use(kV, turns - 1, trailing);
}

// The keys of a stage that its sequence owns. The others may share a box with those, and may hold anything. A zero
// weight does not hide NaN, so their V must become zeros.
struct LiveKeys {
  int first, end;

  __device__ static LiveKeys of(const Job& p, const Task& task, int stage_key) {
    return {task.tile.sequence.first_key(p) - stage_key, task.tile.sequence.length - stage_key};
  }
};

// TMA copies a stage in boxes of 128 bytes of a few keys, which lie in one block. Dense K and V have no blocks,
// so there a box has all of a stage's keys.
struct CacheMaps {
  CUtensorMap kv[2];
  int box_keys;
};

// Where a box begins: at a row of the caches, or at a token and a head of dense K and V.
struct BoxOrigin {
  int row, kv_head;
  bool read_once;  // no other tile has these keys, so they should push nothing out of the L2 cache
};

// Each lane copies one box of each stage. An 8-bit box holds two slabs' dimensions. If it is to be
// widened in place, it lands in the second's place.
template <typename C>
class Boxes {
  static constexpr int kPerKey = C::kBoxColumns;

 public:
  __device__ Boxes(const Job& p, const CacheMaps& maps, Shared<C>& shared)
      : p_(p),
        maps_(maps),
        shared_(shared),
        column_(threadIdx.x % 32 % kPerKey),
        key_(threadIdx.x % 32 / kPerKey * maps.box_keys) {}

  // Of this lane's box. TMA writes zeros for a negative row. The next stage's block is asked for now, since a load
  // takes most of a step to come.
  __device__ BoxOrigin look_up(const Task& task, int stage_key) {
    const bool read_once = task.tile.sequence.packed_rows(p_) <= kRows;
    if (C::kDense) return {task.tile.sequence.table_row + stage_key, task.tile.kv_head, read_once};
    const auto block_of = [&](int key) {
      const bool wanted = key_ < C::kKeys && key + maps_.box_keys > task.first_key && key < task.end_key;
      return wanted ? task.tile.sequence.table(p_)[key / p_.per_block] : -1;
    };
    const int key = stage_key + key_;
    int block = next_block_;
    if (stage_key == task.last_stage) block = block_of(key);
    const int row = cache_row(p_, block, task.tile.kv_head, key % p_.per_block);
    next_block_ = block_of(key - C::kKeys);
    return {row < 0 ? -maps_.box_keys : row, 0, read_once};
  }

  // `barrier` hears when the stage has landed.
  __device__ void copy(int which, unsigned turn, BoxOrigin origin, Barrier& barrier) const {
    const int home = C::kSplitQ ? kK : which;
    if (which == home) shared_.stages[which].ring.wait_empty(turn);
    // The first Q and K would otherwise share the SM's bandwidth with stages that are not needed until later.
    if (turn == (which == kK)) shared_.first_keys_landed.wait(0);
    const int columns = C::kDense && which == kV ? C::kValueSlabs : kPerKey;
    if (threadIdx.x % 32 == 0) barrier.arrive_and_expect_tx(columns * C::kKeys * 128);
    __syncwarp();
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = static_cast<uint64_t>(origin.read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    auto* const stage = shared_.stage(home, turn);
    const auto load = [&](auto instruction, int key, int column, auto... coordinates) {
      const int slab = C::kWidensKeys ? min(2 * column + 1, C::kSlabs - 1) : column + (which != home) * kPerKey;
      instruction.copy(&maps_.kv[which], reinterpret_cast<uint64_t*>(&barrier), hint, stage[slab] + key * 128,
                       (C::kQuantized ? 128 : 64) * column, coordinates...);
    };

    // Lanes that issue their own boxes take 100 cycles each on an H100. That is too slow for the usual small blocks,
    // so there one lane issues them all.
    constexpr int kSmallBox = 16;
    if (!C::kDense && maps_.box_keys == kSmallBox) {
      int rows[C::kKeys / kSmallBox];
#pragma unroll
      for (int i = 0; i < C::kKeys / kSmallBox; ++i) rows[i] = __shfl_sync(kAllLanes, origin.row, i * kPerKey);
      if (!cute::elect_one_sync()) return;
#pragma unroll
      for (int i = 0; i < C::kKeys / kSmallBox * kPerKey; ++i) {
        load(cute::SM90_TMA_LOAD_2D{}, i / kPerKey * kSmallBox, i % kPerKey, rows[i / kPerKey]);
      }
    } else if constexpr (C::kDense) {
      if (key_ < C::kKeys && column_ < columns) load(cute::SM90_TMA_LOAD_3D{}, 0, column_, origin.kv_head, origin.row);
    } else {
      if (key_ < C::kKeys) load(cute::SM90_TMA_LOAD_2D{}, key_, column_, origin.row);
    }
  }

 private:
  const Job& p_;
  const CacheMaps& maps_;
  Shared<C>& shared_;
  int column_;  // of boxes
  int key_;     // in the stage
  int next_block_ = -1;
};

// A warp issues its lanes' boxes one by one, so with small blocks a 16-bit cache needs one for K and one for V.
template <typename C>
__device__ void copy_keys(const Job& p, const CacheMaps& maps, Shared<C>& shared) {
  Boxes<C> boxes(p, maps, shared);
  for_each_stage(shared, true, [&](const Task& task, int key, unsigned turn) {
    boxes.copy(kK, turn, boxes.look_up(task, key), shared.stages[kK].ring.full(turn));
  });
}

// A stage with dead keys is zeroed once the next copy is under way.
template <typename C>
__device__ void copy_values(const Job& p, const CacheMaps& maps, Shared<C>& shared) {
  Boxes<C> boxes(p, maps, shared);
  Stages<C>& stages = shared.stages[kV];
  unsigned landings = 0;  // of stages with dead keys, on two barriers in turn
  unsigned last_turn = 0;
  LiveKeys last_live{0, C::kKeys};

  const auto has_dead = [](LiveKeys live) { return live.first > 0 || live.end < C::kKeys; };
  const auto zero_last_stage = [&] {
    if (!has_dead(last_live)) return;
    stages.landed[landings % 2].wait(landings / 2 % 2);
    ++landings;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const int end = side == 0 ? last_live.first : C::kKeys;
#pragma unroll 1
      for (int key = (side == 0 ? 0 : last_live.end) + threadIdx.x % 32 / 8; key < end; key += 4) {
#pragma unroll
        for (auto& slab : shared.values[stages.ring.index(last_turn)]) {
          reinterpret_cast<uint4*>(slab + key * 128)[threadIdx.x % 8] = {};
        }
      }
    }
    cutlass::arch::fence_view_async_shared();
    arrive_as_warp(stages.ring.full(last_turn));
  };

  for_each_stage(shared, false, [&](const Task& task, int key, unsigned turn) {
    // Boxes that are not wanted are zeros already.
    LiveKeys live = LiveKeys::of(p, task, key);
    if ((live.first & (maps.box_keys - 1)) == 0) live.first = 0;
    if ((live.end & (maps.box_keys - 1)) == 0) live.end = C::kKeys;
    Barrier& barrier = has_dead(live) ? stages.landed[(landings + has_dead(last_live)) % 2] : stages.ring.full(turn);
    boxes.copy(kV, turn, boxes.look_up(task, key), barrier);
    zero_last_stage();
    last_turn = turn;
    last_live = live;
  });
  zero_last_stage();
}

template <typename C>
__device__ void copy_bytes(const Job& p, const CacheMaps& maps, Shared<C>& shared) {
  Boxes<C> boxes(p, maps, shared);
  const auto look_up = [&](const Task& task, int key) { return boxes.look_up(task, key); };
  const auto copy_to_widen = [&](int which, unsigned turn, BoxOrigin origin) {
    boxes.copy(which, turn, origin, shared.stages[which].landed[turn % C::kStages]);
  };
  if constexpr (C::kWidensKeys) {
    for_each_stage_of_both(shared, true, look_up, copy_to_widen);
  } else {
    for_each_stage(shared, true, [&](const Task& task, int key, unsigned turn) {
      const BoxOrigin origin = look_up(task, key);
      boxes.copy(kK, turn, origin, shared.stages[kK].ring.full(turn));
      copy_to_widen(kV, turn, origin);
    });
  }
}

// A warpgroup widens each 8-bit stage: in place, or with a split Q from K's stage into V's. A thread has one row of one
// column of boxes to itself.
template <typename C>
__device__ void widen_stages(const Job& p, Shared<C>& shared) {
  using Byte = typename C::Cache;
  const int key = threadIdx.x % C::kKeys;
  const int column = threadIdx.x % 128 / C::kKeys;
  const auto is_live = [&](const Task& task, int stage_key) {
    const LiveKeys live = LiveKeys::of(p, task, stage_key);
    return live.first <= key && key < live.end;
  };
  const auto chunk = [row = swizzled<128>(key, 0)](char* slab, int i) {
    return reinterpret_cast<uint4*>(slab + (row ^ 16 * i));
  };

  const auto widen_stage = [&](int which, unsigned turn, bool live) {
    Stages<C>& stages = shared.stages[which];
    auto* to = shared.stage(which, turn);
    char* from = C::kSplitQ ? shared.stage(kK, turn)[C::kBoxColumns + column] : to[min(2 * column + 1, C::kSlabs - 1)];
    stages.landed[turn % C::kStages].wait(turn / C::kStages % 2);
    constexpr int kChunks = smaller(C::kDim, 128) / 16;
    uint4 bytes[kChunks] = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (live) bytes[i] = *chunk(from, i);
    }
    if (C::kSplitQ) {
      // The next copy into K's stage need not wait for the widening, which would make it late with small blocks.
      arrive_as_warp(shared.stages[kK].ring.empty(turn));
      stages.ring.wait_empty(turn);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int slab = 2 * column + i / 4;
      if (C::kSlabs == 3 && slab == 3) break;
      *chunk(to[slab], i % 4 * 2) = widen_eight<Byte>(bytes[i].x, bytes[i].y);
      *chunk(to[slab], i % 4 * 2 + 1) = widen_eight<Byte>(bytes[i].z, bytes[i].w);
    }
    cutlass::arch::fence_view_async_shared();
    arrive_as_warp(stages.ring.full(turn));
  };
  if constexpr (C::kWidensKeys) {
    for_each_stage_of_both(shared, false, is_live, widen_stage);
  } else {
    for_each_stage(shared, false, [&](const Task& task, int stage_key, unsigned turn) {
      widen_stage(kV, turn, is_live(task, stage_key));
    });
  }
}

}  // namespace fdops::cuda::hopper
