// Writing and searching the lists of work_lists.h, each with a whole warp, and taking pieces from them.
#pragma once

#include "ops/attention/cuda/warp_scan.cuh"

namespace fdops::cuda {

template <typename Tiling>
__device__ PrefillTotals prefill_totals(const Job& p) {
  PrefillTotals own;
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 32) own.add<Tiling>(p, lanes_sequence(p, first));
  PrefillTotals all{sum_across_lanes(own.cost), __reduce_add_sync(kAllLanes, own.tiles),
                    __reduce_max_sync(kAllLanes, own.longest), sum_across_lanes(own.decode)};
  if constexpr (Tiling::kQueuesDecodes) {
    all.decodes = __reduce_add_sync(kAllLanes, own.decodes);
    all.longest_decode = __reduce_max_sync(kAllLanes, own.longest_decode);
  }
  return all;
}

template <typename Tiling>
__device__ void write_list(const Job& p, int list) {
  if (p.batch > 32 && __isGlobal(p.kv_lens)) prefetch_sequences(p);
  const PrefillTotals all =
      list == kDecodeList && !Tiling::kQueuesDecodes ? PrefillTotals{} : prefill_totals<Tiling>(p);
  ListHead head{0, 0, all.longest};
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 32) {
    const Sequence s = lanes_sequence(p, first);
    const ListedWork own = listed_work<Tiling>(p, s, all, list);
    const unsigned listed = __ballot_sync(kAllLanes, own.work > 0);
    if (listed == 0) continue;

    const int64_t through = running_sum(own.work);
    const int place = head.entries + __popc(listed & ((1u << threadIdx.x % 32) - 1));
    const ListEntry entry = ListEntry::of(s, own, head.total + through - own.work);
    if (own.work > 0) entries_of(p, list)[place] = entry;
    head.total += __shfl_sync(kAllLanes, through, 31);
    head.entries += __popc(listed);
  }
  if (threadIdx.x % 32 == 0) p.list_heads[list] = head;
}

// Asks for the first entries of every list, and for the heads.
__device__ __forceinline__ void prefetch_lists(const Job& p) {
  constexpr int kLinesEach = 32 / kLists;
  const int list = threadIdx.x % 32 / kLinesEach;
  const int entry = threadIdx.x % 32 % kLinesEach * 128 / sizeof(ListEntry);
  const void* line = list < kLists ? static_cast<void*>(entries_of(p, list) + min(entry, p.batch - 1)) : p.list_heads;
  prefetch_to_l1(line);
}

// The lists of a PrefillSchedule that a whole warp runs.
struct WarpLists {
  __device__ static bool is_leader() { return threadIdx.x % 32 == 0; }

  __device__ static void clear_cuts(const Job& p) {
    if (is_leader()) p.cuts[2 * blockIdx.x].tile.count = p.cuts[2 * blockIdx.x + 1].tile.count = 0;
  }

  __device__ static void note_cut(const Job& p, int list, const Cut& cut) {
    if (is_leader()) p.cuts[2 * blockIdx.x + list] = cut;
  }

  __device__ static int take_ticket(const Job& p) {
    return __shfl_sync(kAllLanes, is_leader() ? atomicAdd(p.tickets, 1) : 0, 0);
  }

  // Narrows the list down 32-fold in each round.
  __device__ static ListEntry find(const Job& p, int list, int64_t position) {
    const ListEntry* first = entries_of(p, list);
#pragma unroll 1
    for (int count = p.list_heads[list].entries; count > 1;) {
      const int stride = ceil_div<unsigned>(count, 32);
      const int own = threadIdx.x % 32 * stride;
      const int skipped = (__popc(__ballot_sync(kAllLanes, own < count && first[own].begin <= position)) - 1) * stride;
      first += skipped;
      count = min(stride, count - skipped);
    }
    return *first;
  }
};

// Called by the thread that noted the CTA's cuts, once it has noted them all. Finish reads them without waiting.
__device__ __forceinline__ void let_finish_start() {
  __threadfence();
  let_next_kernel_start();
}

// Called by one warp.
template <typename Schedule>
__device__ __forceinline__ void take_piece(const Job& p, bool is_first, Schedule& saved, Piece& piece) {
  Schedule schedule;
  WarpLists lists;
  if (is_first) {
    prefetch_lists(p);
    schedule.start(p, blockIdx.x);
    lists.clear_cuts(p);
  } else {
    schedule = saved;
  }
  const bool had_noted_cuts = !is_first && schedule.has_noted_cuts();
  const Piece next = schedule.next(p, lists);
  __syncwarp();
  if (!WarpLists::is_leader()) return;
  saved = schedule;
  piece = next;
  if (!had_noted_cuts && schedule.has_noted_cuts()) let_finish_start();
}

// The main loop of a persistent CTA whose warps all work on one piece at a time. `schedule` and `piece` are in shared
// memory, and serve() attends that piece.
template <typename Schedule, typename Serve>
__device__ __forceinline__ void serve_pieces(const Job& p, Schedule& schedule, Piece& piece, Serve serve) {
  wait_for_previous_kernel();
  for (bool is_first = true;; is_first = false) {
    if (threadIdx.x < 32) take_piece(p, is_first, schedule, piece);
    __syncthreads();
    if (piece.tile.count == 0) return;
    serve();
    __syncthreads();
  }
}

}  // namespace fdops::cuda
