// The one CTA that plans a prefill kernel's work, with a warp for each list.
//
// Hopper's prefill starts only when append has left it the SMs, so its CTAs' first pieces are found here too. All that
// takes 3 to 7 us on an H100, which is longer than a small append. So it is done before the wait for the previous
// kernel, in shared memory, on a copy of the metadata. It is done again only if the metadata then turns out to have
// changed.
#pragma once

#include "ops/attention/cuda/warp_lists.cuh"

namespace fdops::cuda {

// The lists of a PrefillSchedule that one thread runs for its first piece, which needs no ticket.
template <typename Tiling>
struct ThreadLists {
  Handover<Tiling>& handover;

  __device__ void note_cut(const Job&, int list, const Cut& cut) {
    handover.cut = cut;
    handover.cut_list = list;
  }

  __device__ static int take_ticket(const Job&) { __builtin_unreachable(); }

  __device__ static ListEntry find(const Job& p, int list, int64_t position) {
    const ListEntry* first = entries_of(p, list);
#pragma unroll 1
    for (int count = p.list_heads[list].entries; count > 1;) {
      const int step = count / 2;
      if (first[step].begin <= position) first += step;
      count -= step;
    }
    return *first;
  }
};

// The planner's dynamic shared memory.
struct PlanDraft {
  static constexpr int kMaxBatch = 128;
  static constexpr int kMaxCtas = 132;
  // A longer append hides the planner anyway, and has more use for the L1 cache that the draft would take.
  static constexpr int kMaxAppendedHeads = 20 * 1024;

  alignas(16) char handovers[kMaxCtas * kHandoverBytes];
  ListEntry entries[kLists * kMaxBatch];
  ListHead heads[kLists];
  int32_t query_offsets[kMaxBatch + 1];
  int32_t kv_lens[kMaxBatch + 1];
  int32_t slots[kMaxBatch + 1];

  // Any other call is planned after the wait, in scratch.
  FDOPS_HOST_DEVICE static bool suits(const Job& p) {
    const bool fits = p.batch <= kMaxBatch && p.prefill_line.shares <= kMaxCtas && !p.skipped;
    // A query head is half the work of a KV head, which has both K and V.
    const int appended_heads = p.paged ? p.kv_heads + (p.prepares_queries ? p.heads / 2 : 0) : 0;
    return p.runs_prefill && p.on_hopper && fits && p.tokens * appended_heads <= kMaxAppendedHeads;
  }

  // The same job, but it reads this copy of the metadata and is planned here.
  __device__ Job redirect(Job p) {
    p.handovers = handovers;
    p.list_entries = entries;
    p.list_heads = heads;
    p.query_offsets = query_offsets;
    p.kv_lens = kv_lens;
    if (p.slots) p.slots = slots;
    return p;
  }

  // One thread's part of the metadata.
  struct Part {
    int offset, length, slot;
  };

  __device__ static Part read_metadata(const Job& p) {
    const int b = threadIdx.x;
    return {b <= p.batch ? __ldcg(p.query_offsets + b) : 0, b < p.batch ? __ldcg(p.kv_lens + b) : 0,
            b < p.batch && p.slots ? __ldcg(p.slots + b) : 0};
  }

  // Tells whether the part differs from the copy before.
  __device__ bool keep(const Part& part, bool has_copy) {
    const int b = threadIdx.x;
    if (b > kMaxBatch) return false;
    const bool differs =
        !has_copy || query_offsets[b] != part.offset || kv_lens[b] != part.length || slots[b] != part.slot;
    query_offsets[b] = part.offset;
    kv_lens[b] = part.length;
    slots[b] = part.slot;
    return differs;
  }

  // Copies the plan into scratch. Called by the whole CTA.
  __device__ void publish(const Job& p) const {
    const auto* from = reinterpret_cast<const uint4*>(handovers);
    const int words = p.prefill_line.shares * kHandoverBytes / 16;
#pragma unroll 2
    for (int i = threadIdx.x; i < words; i += blockDim.x) static_cast<uint4*>(p.handovers)[i] = from[i];

    const int list = threadIdx.x / 32;
    if (list >= kLists) return;
    if (threadIdx.x % 32 == 0) p.list_heads[list] = heads[list];
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < heads[list].entries; i += 32) {
      entries_of(p, list)[i] = entries[list * p.batch + i];
    }
  }
};

// The CTA has a thread for each of the prefill kernel's CTAs, and for each of a draft's offsets.
constexpr int kPlannerThreads = 256;

template <typename Tiling>
__device__ __forceinline__ void write_handover(const Job& p, int cta) {
  static_assert(sizeof(Handover<Tiling>) == kHandoverBytes);
  auto& handover = Handover<Tiling>::of(p, cta);
  handover.cut_list = -1;
  ThreadLists<Tiling> lists{handover};
  decltype(handover.schedule) schedule;
  schedule.start(p, cta);
  handover.piece = schedule.next(p, lists);
  handover.schedule = schedule;
}

template <typename Tiling>
__device__ __forceinline__ void plan_for_hopper(const Job& job) {
  extern __shared__ __align__(16) char planner_memory[];
  auto& draft = *reinterpret_cast<PlanDraft*>(planner_memory);
  const bool drafts = PlanDraft::suits(job);
  const Job p = drafts ? draft.redirect(job) : job;
  const int warp = threadIdx.x / 32;
  // Even and odd CTAs begin on different lines, so they get different warps.
  const int cta = warp / 2 * 64 + threadIdx.x % 32 * 2 + warp % 2;

#pragma unroll 1
  for (int round = drafts ? 0 : 1;; ++round) {
    if (round == 1) wait_for_previous_kernel();
    if (drafts) {
      // The draft is published while the loads that confirm it are under way.
      const PlanDraft::Part part = PlanDraft::read_metadata(job);
      if (round > 0) draft.publish(job);
      if (!__syncthreads_or(draft.keep(part, round > 0))) return;
    }
    if (warp < kLists) write_list<Tiling>(p, warp);
    __syncthreads();
    if (cta < p.prefill_line.shares) write_handover<Tiling>(p, cta);
    if (!drafts) return;
    __syncthreads();
  }
}

// Plans for a Hopper kernel with this tiling, or else has a warp call write_portable_list(list) for each list.
// It may let the next kernel start without having waited itself. So another CTA of its grid must wait, or its caller.
template <typename Tiling, typename WriteList>
__device__ __forceinline__ void plan_work(const Job& p, WriteList write_portable_list) {
  let_next_kernel_start();
  if (kLaunchesEarly && p.on_hopper) {  // the constant spares older archs the time to compile it
    plan_for_hopper<Tiling>(p);
  } else {
    wait_for_previous_kernel();
    if (const int list = threadIdx.x / 32; list < kLists) write_portable_list(list);
  }
  if (threadIdx.x == 0) *p.tickets = 0;
}

__device__ __forceinline__ void plan_prefill(const Job& p) {
  plan_work<HopperTiling>(p, [&](int list) {
    if (portable_tile_rows(p.widest_dim()) == 128) write_list<PortableTiling<128>>(p, list);
    if (portable_tile_rows(p.widest_dim()) == 64) write_list<PortableTiling<256>>(p, list);
  });
}

inline int planner_shared_bytes(const Job& p) { return PlanDraft::suits(p) ? sizeof(PlanDraft) : 0; }

}  // namespace fdops::cuda
