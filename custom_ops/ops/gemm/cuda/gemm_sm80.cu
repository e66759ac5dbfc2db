// The portable GEMM: out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n], where FP8 operands count times their scales.
//
// Operands reach shared memory by cp.async, for mma.sync with float32 sums. FP8 is widened to float16 in registers,
// which is exact. A CTA owns 128 weight rows, 32 to a warp, by 16 or 64 tokens. When that leaves SMs idle, a dense GEMM
// splits K too, and a second kernel adds the partial sums in order.
#include <algorithm>

#include "ops/gemm/cuda/gemm.cuh"

namespace fdops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileN = 128;
constexpr int kStepK = 64;            // bytes
constexpr int kChunks = kStepK / 16;  // of 16 bytes, in a row of a stage

int64_t row_bytes(const GemmProblem& problem) { return problem.k * element_bytes(problem.dtype); }

int count_splits(const GemmProblem& problem, const Context& context) {
  const int64_t tiles =
      ceil_div<int64_t>(problem.m, gemm_sm80_tile_m(problem.m)) * ceil_div<int64_t>(problem.n, kTileN);
  return std::clamp<int64_t>(std::min(3 * context.card.sms / tiles, row_bytes(problem) / (4 * kStepK)), 1, 16);
}

struct Arguments {
  GemmProblem problem;
  TileScheduler tiles;
  BlockScales block_scales;
  OutputLayout out;
  int64_t row_bytes;
  int splits;
  float* partials;    // [splits, m, n], if there are several
  const int* x_rows;  // as in RowTiles
};

template <GemmFormat kFormat, int kTokens>
struct Config {
  static constexpr int kTileM = kTokens;
  static constexpr bool kE5m2 = kFormat == GemmFormat::kE5m2;
  static constexpr bool kWidens = !is_16_bit(kFormat);
  static constexpr bool kBlockScales = has_block_scales(kFormat);
  static constexpr int kMmas = kWidens ? 4 : 2;  // along K, in a step
  // A part is the bytes of a step that share their block scales.
  static constexpr int kParts = kFormat == GemmFormat::kNarrowBlocks ? 2 : 1;
  static constexpr int kStages = kBlockScales && kTileM == 64 ? 3 : 4;  // which fit in 48 KB
  using Half = std::conditional_t<kFormat == GemmFormat::kBfloat16, nv_bfloat16, half>;

  struct Operands {
    uint4 weights[kTileN * kChunks], tokens[kTileM * kChunks];
  };
  struct ScaledOperands : Operands {
    float scales[kParts][kTileN + kTileM];  // the weights', then the tokens'
  };
  using Stage = std::conditional_t<kBlockScales, ScaledOperands, Operands>;
};

// Four FP8 values as two pairs of float16. Each comes out divided by kWidenedScale.
#if __CUDA_ARCH__ >= 890
template <bool kE5m2>
constexpr float kWidenedScale = 1;
#else
template <bool kE5m2>
constexpr float kWidenedScale = kE5m2 ? 1 : 256;
#endif

template <bool kE5m2>
__device__ __forceinline__ uint2 widen(uint32_t bytes) {
  if constexpr (kE5m2) return {__byte_perm(0, bytes, 0x5040), __byte_perm(0, bytes, 0x7060)};
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.x) : "h"(uint16_t(bytes)));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.y) : "h"(uint16_t(bytes >> 16)));
  return pairs;
#else
  // Exponent and mantissa move down one bit. Only NaN carries when 1 is added, which sets the top exponent bit.
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t magnitudes = bytes & ~kSigns, nans = (magnitudes + 0x01010101) & kSigns;
  const uint32_t high = (bytes & kSigns) | ((magnitudes | nans) >> 1 & ~kSigns), low = bytes << 7 & kSigns;
  return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
#endif
}

// A lane's share of eight rows of a stage, for each MMA of the step. The order of K within a part is free if both
// operands agree, so the lane takes consecutive bytes.
template <typename C>
__device__ __forceinline__ void read_fragments(uint2 (&fragments)[C::kMmas], const uint4* eight_rows) {
  const int lane = threadIdx.x % 32;
  uint4 words;
  if constexpr (C::kParts == 1) {
    words = eight_rows[lane];
  } else {
    const uint2* row = reinterpret_cast<const uint2*>(eight_rows + lane / 4 * kChunks);
    const uint2 first = row[lane % 4];
    const uint2 second = row[4 + lane % 4];
    words = {first.x, first.y, second.x, second.y};
  }
  if constexpr (C::kWidens) {
    fragments[0] = widen<C::kE5m2>(words.x);
    fragments[1] = widen<C::kE5m2>(words.y);
    fragments[2] = widen<C::kE5m2>(words.z);
    fragments[3] = widen<C::kE5m2>(words.w);
  } else {
    fragments[0] = {words.x, words.y};
    fragments[1] = {words.z, words.w};
  }
}

// sums[block][j][i] of a lane is at the warp's weight row 16 block + lane / 4 + 8 (i / 2), and at token
// 8 j + 2 (lane % 4) + i % 2.
template <typename C>
__device__ __forceinline__ void multiply_stage(float (&sums)[2][C::kTileM / 8][4], const typename C::Stage& stage) {
  constexpr int kMmasPerPart = C::kMmas / C::kParts;
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 32;
  uint2 rows[4][C::kMmas];
#pragma unroll
  for (int i = 0; i < 4; ++i) read_fragments<C>(rows[i], stage.weights + (warp_row + 8 * i) * kChunks);
#pragma unroll
  for (int j = 0; j < C::kTileM / 8; ++j) {
    uint2 columns[C::kMmas];
    read_fragments<C>(columns, stage.tokens + 8 * j * kChunks);
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) {
      float partial[2][4] = {};
#pragma unroll
      for (int k = part * kMmasPerPart; k < (part + 1) * kMmasPerPart; ++k) {
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          const uint2 upper = rows[2 * block][k];
          const uint2 lower = rows[2 * block + 1][k];
          const uint32_t sixteen_rows[] = {upper.x, lower.x, upper.y, lower.y};
          float* to = C::kBlockScales ? partial[block] : sums[block][j];
          mma<typename C::Half>(to, sixteen_rows, columns[k].x, columns[k].y);
        }
      }
      if constexpr (C::kBlockScales) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float weight_scale = stage.scales[part][warp_row + i / 2 * 8 + lane / 4];
          const float x_scale = stage.scales[part][kTileN + 8 * j + lane % 4 * 2 + i % 2];
          sums[i / 4][j][i % 4] += partial[i / 4][i % 4] * (x_scale * weight_scale);
        }
      }
    }
  }
}

// Starts to copy one step of K. Bytes past the last row or past a row's end become zero. `sources` is null, or
// says which row of the matrix each row is.
template <int kRows>
__device__ __forceinline__ void load_rows(uint4* to, const Matrix& matrix, int64_t first_row, int64_t end_row,
                                          int64_t first_k, int64_t row_bytes, const int* sources = nullptr) {
  const int64_t column = first_k + threadIdx.x % kChunks * 16;
  const int bytes_in_row = max(min(row_bytes - column, int64_t{16}), int64_t{0});
#pragma unroll
  for (int i = 0; i < kRows * kChunks; i += kThreads) {
    const int chunk = i + threadIdx.x;
    if (kRows * kChunks < kThreads && chunk >= kRows * kChunks) break;
    const int64_t row = first_row + chunk / kChunks;
    const int bytes = row < end_row ? bytes_in_row : 0;
    const uint8_t* from = matrix.data + (bytes ? (sources ? sources[row] : row) * matrix.row_stride + column : 0);
    const uint32_t address = shared_address(to + chunk);
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes)
                 : "memory");
  }
}

__device__ __forceinline__ void finish(const Arguments& args, int group, int64_t m, int64_t n, float sum) {
  const GemmProblem& problem = args.problem;
  const bool has_row_scales = problem.x_scale.data && !problem.scale_block;
  const float x_scale = has_row_scales ? problem.x_scale[m] : 1;
  const float weight_scale = has_row_scales ? problem.weight_scale[group * problem.n + n] : 1;
  const float bias = bias_value(problem, load_bias_bits(problem, n));
  store_output(problem, args.out.index(m, n), scale_and_add(sum, x_scale, weight_scale, bias));
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 3) gemm_kernel(const Arguments args) {
  constexpr int kStages = C::kStages;
  __shared__ typename C::Stage stages[kStages];
  const GemmProblem& problem = args.problem;
  const int64_t all_steps = ceil_div<int64_t>(args.row_bytes, kStepK);
  const int64_t first_step = all_steps * blockIdx.y / args.splits;
  const int steps = all_steps * (blockIdx.y + 1) / args.splits - first_step;

  // A grouped GEMM's grid is sized for the most tiles there can be.
  wait_for_previous_kernel();
  const bool grouped = args.tiles.is_grouped();
  const Tile tile = args.tiles.tile(grouped, blockIdx.x);
  if (blockIdx.x >= args.tiles.units(grouped)) return;

  const int64_t group_row = tile.group * problem.n;
  const auto load = [&](int step) {
    if (step < steps) {
      typename C::Stage& stage = stages[step % kStages];
      const int64_t first_k = (first_step + step) * kStepK;
      load_rows<kTileN>(stage.weights, problem.weight, group_row + tile.n, group_row + problem.n, first_k,
                        args.row_bytes);
      load_rows<C::kTileM>(stage.tokens, problem.x, tile.m, tile.end_m, first_k, args.row_bytes, args.x_rows);
      if constexpr (C::kBlockScales) {
        const BlockScales& from = args.block_scales;
#pragma unroll
        for (int part = 0; part < C::kParts; ++part) {
          float* to = stage.scales[part] + threadIdx.x;
          const int k = first_k + part * kStepK / C::kParts;
          from.copy(to, from.of_weight(tile, threadIdx.x), k);
          if (threadIdx.x < C::kTileM) from.copy(to + kTileN, from.of_x(tile, threadIdx.x), k);
        }
      }
    }
    commit_copies();
  };

  for (int step = 0; step < kStages - 1; ++step) load(step);
  float sums[2][C::kTileM / 8][4] = {};
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this step has landed, and every warp has left the stage that is refilled next
    load(step + kStages - 1);
    multiply_stage<C>(sums, stages[step % kStages]);
  }
  let_next_kernel_start();

  // Through shared memory, eight tokens at a time, so that a thread ends up with one weight row and stores coalesce.
  constexpr float kUndoWidening = C::kWidens ? kWidenedScale<C::kE5m2> * kWidenedScale<C::kE5m2> : 1;
  auto* transposed = reinterpret_cast<float (*)[kTileN + 4]>(stages);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int64_t n = tile.n + threadIdx.x;
#pragma unroll
  for (int j = 0; j < C::kTileM / 8; ++j) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      transposed[lane % 4 * 2 + i % 2][warp * 32 + i / 2 * 8 + lane / 4] = sums[i / 4][j][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < 8; ++token) {
      const int64_t m = tile.m + j * 8 + token;
      if (m >= tile.end_m || n >= problem.n) break;
      const float sum = transposed[token][threadIdx.x] * kUndoWidening;
      if (args.splits == 1) {
        finish(args, tile.group, m, n, sum);
      } else {
        args.partials[(blockIdx.y * problem.m + m) * problem.n + n] = sum;
      }
    }
  }
}

__global__ void add_partials(const Arguments args) {
  const GemmProblem& problem = args.problem;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int size = problem.m * problem.n;  // only small outputs are split
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= size) return;
  float sum = 0;
  for (int i = 0; i < args.splits; ++i) sum += args.partials[i * size + index];
  finish(args, 0, index / int(problem.n), index % int(problem.n), sum);
}

template <int kTileM>
auto choose_kernel(GemmFormat format) {
  switch (format) {
    case GemmFormat::kE5m2:
      return gemm_kernel<Config<GemmFormat::kE5m2, kTileM>>;
    case GemmFormat::kBlocks:
      return gemm_kernel<Config<GemmFormat::kBlocks, kTileM>>;
    case GemmFormat::kNarrowBlocks:
      return gemm_kernel<Config<GemmFormat::kNarrowBlocks, kTileM>>;
    case GemmFormat::kFloat16:
      return gemm_kernel<Config<GemmFormat::kFloat16, kTileM>>;
    case GemmFormat::kBfloat16:
      return gemm_kernel<Config<GemmFormat::kBfloat16, kTileM>>;
    default:
      return gemm_kernel<Config<GemmFormat::kE4m3, kTileM>>;
  }
}

}  // namespace

int gemm_sm80_tile_m(int64_t rows) { return rows <= 32 ? 16 : 64; }

int64_t gemm_sm80_scratch_bytes(const GemmProblem& problem, const Context& context) {
  const int splits = count_splits(problem, context);
  return splits == 1 ? 0 : splits * problem.m * problem.n * sizeof(float);
}

void gemm_sm80(const GemmProblem& problem, const RowTiles& row_tiles, OutputGaps gaps, void* scratch,
               const Context& context) {
  const bool grouped = row_tiles.list != nullptr;
  const int tile_m = grouped ? row_tiles.tile_m : gemm_sm80_tile_m(problem.m);
  const int tiles_m = grouped ? row_tiles.capacity : ceil_div<int>(problem.m, tile_m);
  const int tiles_n = ceil_div<int>(problem.n, kTileN);
  const TileScheduler tiles(problem.m, {tile_m}, {kTileN}, tiles_m, tiles_n, grouped ? 1 : tiles_m, row_tiles);
  const int splits = grouped ? 1 : count_splits(problem, context);
  const Arguments args{problem,
                       tiles,
                       BlockScales(problem, problem.n),
                       OutputLayout(problem, gaps),
                       row_bytes(problem),
                       splits,
                       static_cast<float*>(scratch),
                       row_tiles.x_rows};

  const auto kernel = tile_m == 16 ? choose_kernel<16>(format_of(problem)) : choose_kernel<64>(format_of(problem));
  launch(kernel, {dim3(tiles_m * tiles_n, splits), kThreads}, context, args);
  if (splits == 1) return;
  const dim3 grid(ceil_div<int64_t>(problem.m * problem.n, kThreads));
  launch(add_partials, {grid, kThreads}, context, args);
}

}  // namespace fdops::cuda
