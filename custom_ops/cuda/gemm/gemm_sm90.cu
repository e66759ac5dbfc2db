// The FP8 GEMM for Hopper: out[m, n] = x_scale[m] * weight_scale[n] * sum_k x[m, k] * weight[n, k] + bias[n].
//
// A CTA computes tiles of the output as core/gemm_plan.h describes. One warp streams both operands by TMA through a
// ring of stages, others fetch scales and bias, and one or two warpgroups multiply. wgmma's own FP8 sums keep only
// about 14 bits, so unless the caller asks for fast_accum each 128 of K starts from zero and is added to float32
// registers.
//
// With many tokens, CTAs are persistent and pairs of them share an operand by multicast. With few, the weights become
// wgmma's rows, and a cluster splits K so that every SM helps to read them.
#include "cuda/gemm/epilogue_sm90.cuh"

namespace fdops::cuda {
namespace gemm90 {
namespace {

template <int kTile, bool kE5m2>
struct Config {
  static constexpr int kRows = kGemmTiles[kTile].rows, kColumns = kGemmTiles[kTile].columns;
  static constexpr int kConsumers = 128 * kGemmTiles[kTile].warpgroups();
  static constexpr int kCtasPerSm = kGemmTiles[kTile].ctas_per_sm();
  static constexpr int kBlocks = kRows * 2 / kConsumers;  // of 64 rows, per warpgroup
  static constexpr int kStageBytes = (kRows + kColumns) * kGemmStepK;
  // Consumers that need over 168 registers take them from the producers, who must then be a whole warpgroup.
  static constexpr bool kMovesRegisters = kRows * kColumns >= 128 * 128;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? 128 : 64);
  static constexpr int kFactorLoaders = kThreads - kConsumers - 32;

  using Element = std::conditional_t<kE5m2, cute::float_e5m2_t, cute::float_e4m3_t>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float,
                                                        cute::Shape<cute::_64, cute::Int<kColumns>, cute::_32>>());
  using Shared = Control<kRows, kColumns>;
  using Sums = float[kBlocks][kColumns / 2];
  static_assert(sizeof(Shared) <= kGemmControlBytes);
};

// Loads this CTA's slice of an operand's tile into every CTA of the mask.
__device__ __forceinline__ void load_slice(const CUtensorMap* map, Barrier& full, uint8_t* to, int k, int row,
                                           bool shared, uint16_t mask, uint64_t hint) {
  auto* barrier = reinterpret_cast<uint64_t*>(&full);
  if (shared) {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, barrier, mask, hint, to, k, row);
  } else {
    cute::SM90_TMA_LOAD_2D::copy(map, barrier, hint, to, k, row);
  }
}

template <typename C>
__device__ __forceinline__ void load_operands(const Arguments& args, const Place& place, uint8_t* stages,
                                              typename C::Shared& shared) {
  const GemmPlan& plan = args.plan;
  const int x_row = place.n * plan.tile_m() / 2, weight_row = place.m * plan.tile_n() / 2;
  const int x_offset = (x_row + (plan.swapped ? C::kRows : 0)) * kGemmStepK;
  const int weight_offset = (weight_row + (plan.swapped ? 0 : C::kRows)) * kGemmStepK;
  const int first_rank = place.split * place.sharers;
  const uint16_t x_mask = (1 | 1 << plan.cluster_m) << (first_rank + place.m);
  const uint16_t weight_mask = 3 << (first_rank + place.n * plan.cluster_m);
  const int first_k = place.first_step * kGemmStepK, end_k = first_k + place.steps * kGemmStepK;
  constexpr auto kNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const uint64_t weight_hint = args.layout.hint ? uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST) : kNormal;

  // The previous kernel may still be writing the weights. L2 is coherent, so a prefetch is safe where a load is not.
  Corner corner = tile_corner(args, place, place.first_unit);
  if (args.layout.trigger == 0) let_next_kernel_start();
  if (corner.m < plan.tile_m() * plan.cluster_m) {
#pragma unroll 1
    for (int step = 0; step < min(place.steps, args.layout.prefetch); ++step) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&args.weight, first_k + step * kGemmStepK, corner.n + weight_row);
    }
  }
  wait_for_previous_kernel();
  if (args.layout.trigger == 1) let_next_kernel_start();

  Cursor cursor;
  for (int unit = place.first_unit;;) {
#pragma unroll 1
    for (int k = first_k; k < end_k; k += kGemmStepK, cursor.advance(args.layout.stages)) {
      uint8_t* stage = stages + cursor.stage * C::kStageBytes;
      Barrier& full = shared.full[cursor.stage];
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
      full.arrive_and_expect_tx(args.stage_load_bytes);
      load_slice(&args.weight, full, stage + weight_offset, k, corner.n + weight_row, plan.cluster_m > 1, weight_mask,
                 weight_hint);
      load_slice(&args.x, full, stage + x_offset, k, corner.m + x_row, plan.cluster_n > 1, x_mask, kNormal);
    }
    if ((unit += place.unit_stride) >= place.units) break;
    corner = tile_corner(args, place, unit);
  }
  // Now, so that the next kernel's prefetch keeps memory busy while this one drains.
  let_next_kernel_start();
}

template <typename C>
__device__ __forceinline__ void load_factors(const Arguments& args, const Place& place, typename C::Shared& shared) {
  const GemmProblem& problem = args.problem;
  const int tile_m = args.plan.tile_m(), tile_n = args.plan.tile_n();
  const Factors factors(shared.factors, tile_m, tile_n);
  constexpr int kEach = ceil_div(C::kRows > C::kColumns ? C::kRows : C::kColumns, C::kFactorLoaders);
  const int first = threadIdx.x - (C::kThreads - C::kFactorLoaders);
  uint32_t phase = 1;
  for (int unit = place.first_unit; unit < place.units; unit += place.unit_stride, phase ^= 1) {
    const Corner corner = tile_corner(args, place, unit);
    wait_for_previous_kernel();
    shared.factors_empty.wait(phase);
    // All loads come first, since a short tile cannot hide one trip to memory after another.
    float x_scales[kEach], weight_scales[kEach];
    uint32_t biases[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int at = first + i * C::kFactorLoaders, n = min(corner.n + at, int(problem.n) - 1);
      x_scales[i] = problem.x_scale[min(corner.m + at, int(problem.m) - 1)];
      weight_scales[i] = problem.weight_scale[n];
      biases[i] = load_bias_bits(problem, n);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int at = first + i * C::kFactorLoaders;
      if (at < tile_m) factors.x_scale[at] = x_scales[i];
      if (at < tile_n) factors.weight_scale[at] = weight_scales[i], factors.bias[at] = bias_value(problem, biases[i]);
    }
    shared.factors_full.arrive();
  }
}

// The start address is in the descriptor's low word, and never carries out of it.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  uint32_t low = uint32_t(descriptor) + bytes / 16;
  asm volatile("" : "+r"(low));  // computed here, rather than where it is used
  return (descriptor & ~uint64_t{UINT32_MAX}) | low;
}

// Issues sums (+)= 64 rows * columns over one stage, as one group.
template <typename C>
__device__ __forceinline__ void multiply_stage(float (&sums)[C::kColumns / 2], bool accumulate, uint64_t rows,
                                               uint64_t columns) {
  pin_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kGemmStepK / 32; ++i)
    wgmma<typename C::Mma>(sums, accumulate || i, rows + 2 * i, columns + 2 * i);
  cute::warpgroup_commit_batch();
}

// A stage is free once every warp of every CTA that its loads reach has released it.
__device__ __forceinline__ void release(Barrier& empty, const Place& place) {
  const int lane = threadIdx.x % 32;
  empty.arrive(place.split * place.sharers + lane, lane < place.sharers);
}

template <typename C, int kMode>
__device__ __forceinline__ void multiply_tile(typename C::Sums& sums, const Arguments& args, const Place& place,
                                              uint64_t rows, uint64_t columns, typename C::Shared& shared,
                                              Cursor& cursor) {
  constexpr int kBlockOffset = 64 * kGemmStepK / 16;
  if constexpr (kMode == 2) {  // KNOB
    float even[C::kColumns / 2], odd[C::kColumns / 2];
    const auto issue = [&](auto& part) {
      const int offset = cursor.stage * (C::kStageBytes / 16), stage = cursor.stage;
      shared.full[stage].wait(cursor.phase);
      multiply_stage<C>(part, false, rows + offset, columns + offset);
      cursor.advance(args.layout.stages);
      return stage;
    };
    const auto add = [&](auto& part, int stage) {
      pin_registers(part);
      release(shared.empty[stage], place);
#pragma unroll
      for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] += part[i];
    };
    int step = 0;
    for (; step + 4 <= place.steps; step += 4) {
      const int a = issue(even), b = issue(odd);
      cute::warpgroup_wait<1>();
      add(even, a);
      const int c = issue(even);
      cute::warpgroup_wait<1>();
      add(odd, b);
      const int d = issue(odd);
      cute::warpgroup_wait<1>();
      add(even, c);
      cute::warpgroup_wait<0>();
      add(odd, d);
    }
    for (; step < place.steps; ++step) {
      const int a = issue(even);
      cute::warpgroup_wait<0>();
      add(even, a);
    }
    return;
  }
  // What the next step needs is worked out while the tensor cores are busy with this one.
  uint64_t stage_rows, stage_columns;
  bool landed;
  const auto look_ahead = [&] {
    stage_rows = advance_descriptor(rows, cursor.stage * C::kStageBytes);
    stage_columns = advance_descriptor(columns, cursor.stage * C::kStageBytes);
    landed = shared.full[cursor.stage].test_wait(cursor.phase);
  };
  look_ahead();
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step) {
    const int stage = cursor.stage;
    if (!landed) shared.full[stage].wait(cursor.phase);
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      float part[C::kColumns / 2];
      multiply_stage<C>(kMode == 1 ? sums[block] : part, kMode == 1, stage_rows + block * kBlockOffset, stage_columns);
      if (block == C::kBlocks - 1) cursor.advance(args.layout.stages), look_ahead();
      if constexpr (kMode != 1) {
        // While this warpgroup adds, the tensor cores work for the other.
        cute::warpgroup_wait<0>();
        pin_registers(part);
        if (block == C::kBlocks - 1) release(shared.empty[stage], place);
#pragma unroll
        for (int i = 0; i < C::kColumns / 2; ++i) sums[block][i] += part[i];
      }
    }
    if constexpr (kMode == 1) {
      cute::warpgroup_wait<C::kBlocks>();
      if (step > 0) release(shared.empty[previous_stage], place);
      previous_stage = stage;
    }
  }
  if constexpr (kMode == 1) {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& block : sums) pin_registers(block);
    release(shared.empty[previous_stage], place);
  }
}

template <typename C, int kMode>
__device__ __forceinline__ void consume(const Arguments& args, const Place& place, uint8_t* memory,
                                        typename C::Shared& shared, int warp) {
  const int group_row = warp / 4 * 64 * C::kBlocks, first_row = group_row + warp % 4 * 16;
  const uint64_t rows = wgmma_descriptor(memory + group_row * kGemmStepK);
  const uint64_t columns = wgmma_descriptor(memory + C::kRows * kGemmStepK);
  Cursor cursor;
  uint32_t phase = 0;
  for (int unit = place.first_unit; unit < place.units; unit += place.unit_stride, phase ^= 1) {
    const Corner corner = tile_corner(args, place, unit);
    typename C::Sums sums = {};
    multiply_tile<C, kMode>(sums, args, place, rows, columns, shared, cursor);
    shared.factors_full.wait(phase);

    if (C::kColumns >= 64 && args.layout.persistent) {
      const Factors factors(shared.factors, C::kRows, C::kColumns);
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block) {
        const int slot = args.layout.staging_blocks > 1 ? warp + 8 * block : warp;
        const bool wait = block == 0 || args.layout.staging_blocks == 1;
        uint8_t* staging = memory + args.layout.staging_offset + slot * 16 * C::kColumns * 2;
        if (args.problem.out_dtype == FDOPS_FLOAT16) {
          store_by_tma<true>(args, sums[block], factors, staging, corner, first_row + 64 * block, wait);
        } else {
          store_by_tma<false>(args, sums[block], factors, staging, corner, first_row + 64 * block, wait);
        }
      }
      shared.factors_empty.arrive();
    } else {
      // This is the CTA's only tile, so the stages are free once both warpgroups have left them.
      auto* partials = reinterpret_cast<float*>(memory);
      cutlass::arch::NamedBarrier::sync(C::kConsumers, 0);
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block)
        write_partials(args, sums[block], partials, first_row + 64 * block);
      const Factors factors(shared.factors, args.plan.tile_m(), args.plan.tile_n());
      constexpr int kBatch = C::kColumns <= 32 ? 1 : C::kColumns <= 64 ? 2 : 4;
      reduce_and_store<C::kConsumers, kBatch>(args, place, partials, factors, corner);
      break;
    }
  }
  // Shared memory must outlast TMA's reads of it, and the other CTAs' reads and arrivals.
  __syncwarp();
  if (args.plan.cluster_size() > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  cute::tma_store_wait<0>();
}

template <typename C, int kMode>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm) gemm_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory + args.layout.control_offset);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const Place place(args);

  if (threadIdx.x == C::kConsumers) {
    cute::prefetch_tma_descriptor(&args.weight);
    cute::prefetch_tma_descriptor(&args.x);
    if (args.layout.persistent) cute::prefetch_tma_descriptor(&args.out);
    shared.factors_full.init(C::kFactorLoaders);
    shared.factors_empty.init(C::kConsumers);
  }
  if (threadIdx.x < kGemmMaxStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(C::kConsumers / 32 * place.sharers);
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (place.sharers > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  // Consumers write only what they made of the producers' loads, so the producers' waits order them too.
  if (warp < C::kConsumers / 32) {
    if constexpr (C::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    consume<C, kMode>(args, place, memory, shared, warp);
  } else {
    if constexpr (C::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == C::kConsumers / 32 && cute::elect_one_sync()) load_operands<C>(args, place, memory, shared);
    if (warp > C::kConsumers / 32) load_factors<C>(args, place, shared);
  }
}

template <int kTile, bool kE5m2>
void launch_tile(const Arguments& args, void* stream) {
  using C = Config<kTile, kE5m2>;
  auto kernel = gemm_kernel<C, 0>;
  // Smaller tiles wait for memory, so fast_accum would gain them nothing.
  if constexpr (C::kMovesRegisters && !kE5m2) {
    if (args.problem.fast_accum) kernel = gemm_kernel<C, 1>;
  }
  if constexpr (!kE5m2 && (kTile == 1 || kTile == 2 || kTile == 7 || kTile == 8 || kTile == 9)) {  // KNOB
    if (args.layout.staging_blocks == 0) kernel = gemm_kernel<C, 2>;
  }
  const dim3 grid(args.layout.ctas), cluster(args.plan.cluster_size());
  launch(kernel, {grid, C::kThreads, args.layout.shared_bytes, cluster}, stream, args);
}

template <int... kTile>
void launch_plan(const Arguments& args, void* stream, std::integer_sequence<int, kTile...>) {
  const GemmTile tile = args.plan.tile;
  const bool e5m2 = args.problem.dtype == FDOPS_FLOAT8_E5M2;
  ((tile.rows == kGemmTiles[kTile].rows && tile.columns == kGemmTiles[kTile].columns
        ? (e5m2 ? launch_tile<kTile, true> : launch_tile<kTile, false>)(args, stream)
        : void()),
   ...);
}

// An operand with fewer rows than a tile loads only those. What the other rows hold reaches no output.
int box_rows(int64_t rows, int tile_rows, int sharers) {
  return sharers > 1 ? tile_rows / sharers : std::min<int64_t>(rows, tile_rows);
}

CUtensorMap operand_map(const Fp8Matrix& matrix, int64_t rows, int64_t k, int box_rows) {
  return tensor_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT8, matrix.data, {cuuint64_t(k), cuuint64_t(rows)},
                       {cuuint64_t(matrix.row_stride)}, {kGemmStepK, cuuint32_t(box_rows)});
}

CUtensorMap output_map(const GemmProblem& problem, int tile_columns) {
  const cuuint32_t columns = output_box_columns(tile_columns);
  const auto swizzle = columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  return tensor_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT16, problem.out, {cuuint64_t(problem.n), cuuint64_t(problem.m)},
                       {cuuint64_t(problem.n * 2)}, {columns, 16}, swizzle);
}

}  // namespace
}  // namespace gemm90

void gemm_sm90(const GemmProblem& problem, const GemmPlan& plan, const GemmLayout& layout, void* stream) {
  using namespace gemm90;
  const int x_rows = box_rows(problem.m, plan.tile_m(), plan.cluster_n);
  const int weight_rows = box_rows(problem.n, plan.tile_n(), plan.cluster_m);
  const Arguments args{operand_map(problem.x, problem.m, problem.k, x_rows),
                       operand_map(problem.weight, problem.n, problem.k, weight_rows),
                       layout.persistent ? output_map(problem, plan.tile.columns) : CUtensorMap{},
                       problem,
                       plan,
                       layout,
                       (x_rows * plan.cluster_n + weight_rows * plan.cluster_m) * kGemmStepK,
                       problem.n % 4 == 0 && is_aligned(problem.out, 4 * element_bytes(problem.out_dtype))};
  launch_plan(args, stream, std::make_integer_sequence<int, std::size(kGemmTiles)>{});
}

}  // namespace fdops::cuda
