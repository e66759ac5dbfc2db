// The absorbed form's two projections. Each is a small GEMM for each head, whose rows lie between the other heads' and
// whose weights may be transposed, and ops/gemm takes neither.
//
// They run on mma.sync. A CTA computes a tile of one head's output, and each warp a square of that. The operands come
// through a ring of stages, 64 of the depth at a time. With few rows, the time is that of one warp's instructions.
//
// In shared memory everything is a stack of swizzled 128-byte rows. Where a matrix is wider than those 64 elements, it
// is cut into slabs that lie one after another.
#include "ops/attention/cuda/head_slice.cuh"
#include "ops/latent_attention/cuda/launches.cuh"

namespace fdops::cuda::mla {
namespace {

constexpr int kDepth = 64;
constexpr int kRingBytes = 96 << 10;  // fits Ada

// The warps lie four abreast.
template <int kWarpsDown, int kWarpSide>
struct TileShape {
  static constexpr int kSide = kWarpSide;
  static constexpr int kRows = kWarpsDown * kSide;
  static constexpr int kColumns = 4 * kSide;
  static constexpr int kThreads = 128 * kWarpsDown;

  struct Stage {
    char x[kRows * 128];
    char weights[kColumns * 128];
  };
  static constexpr int kStages = kRingBytes / sizeof(Stage);

  static dim3 grid(const Projection& p) {
    return dim3(ceil_div(p.rows, kRows) * p.heads, ceil_div(p.columns, kColumns));
  }
};

using SmallTile = TileShape<1, 16>;
using LargeTile = TileShape<2, 32>;

template <typename T, typename Shape, bool kTransposed>
class TileProduct {
  using Stage = typename Shape::Stage;
  static constexpr int kSide = Shape::kSide;
  static constexpr int kAhead = Shape::kStages - 1;
  // A thread copies the same chunk of every kRowsAtOnce-th row of a stage.
  static constexpr int kRowsAtOnce = Shape::kThreads / 8;
  static constexpr int kRowsEach = Shape::kRows / kRowsAtOnce;

 public:
  __device__ TileProduct(const Projection& p, bool is_x_aligned, char* memory)
      : p_(p),
        is_x_aligned_(is_x_aligned),
        ring_(reinterpret_cast<Stage*>(memory)),
        steps_(ceil_div(p.depth, kDepth)),
        head_(blockIdx.x % p.heads),
        first_row_(blockIdx.x / p.heads * Shape::kRows),
        first_column_(blockIdx.y * Shape::kColumns) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = first_row_ + own_row() + i * kRowsAtOnce;
      x_[i] = head_of<T>(p.x, row, head_) + own_element();
      is_live_[i] = row < p.rows && !(p.skipped_rows && __ldcg(reinterpret_cast<const uint8_t*>(p.skipped_rows) + row));
    }
    weights_ = kTransposed ? head_of<T>(p.weights, first_column_ + own_row(), head_) + own_element()
                           : head_of<T>(p.weights, own_row(), head_) + first_column_ + own_element();
  }

  // Called by the whole CTA.
  __device__ bool has_rows() const {
    static_assert(kRowsEach <= 2);
    return !p_.skipped_rows || __syncthreads_or(is_live_[0] || is_live_[kRowsEach - 1]);
  }

  __device__ void start_weights() const {
#pragma unroll 1
    for (int step = 0; step < min(steps_, kAhead); ++step) copy_weights(step);
  }

  // Each round starts one stage's copies, and multiplies the stage that was started kAhead rounds before.
  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      if (step < steps_) copy_x(step);
      commit_copies();
    }
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      wait_for_copies<kAhead - 1>();
      __syncthreads();  // which also shows that all are done with the stage before
      if (step + kAhead < steps_) {
        copy_weights(step + kAhead);
        copy_x(step + kAhead);
      }
      commit_copies();
      multiply(stage(step));
    }
    __syncthreads();
    store();
  }

 private:
  __device__ void copy_x(int step) const {
    const uint32_t to = shared_address(stage(step).x) + own_offset();
    const bool in_depth = step * kDepth + own_element() < p_.depth;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      copy_chunk_to_shared(to + i * kRowsAtOnce * 128, x_[i] + step * kDepth, is_live_[i] && in_depth, is_x_aligned_);
    }
  }

  __device__ void copy_weights(int step) const {
    const uint32_t to = shared_address(stage(step).weights) + own_offset();
    const int stride = p_.weights.token_stride;
#pragma unroll
    for (int row = 0; row < Shape::kColumns; row += kRowsAtOnce) {
      // From this thread's first chunk.
      const int depth = step * kDepth + (kTransposed ? 0 : row % kDepth);
      const int column = kTransposed ? row : row / kDepth * 64;
      const bool exists = depth + (kTransposed ? own_element() : own_row()) < p_.depth &&
                          first_column_ + column + (kTransposed ? own_row() : own_element()) < p_.columns;
      copy_async<16>(to + row * 128, weights_ + (kTransposed ? column * stride + depth : depth * stride + column),
                     exists);
    }
  }

  __device__ void multiply(const Stage& stage) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      uint32_t a[kSide / 16][4];
#pragma unroll
      for (int m = 0; m < kSide / 16; ++m) {
        load_matrices(a[m],
                      shared_address(stage.x) + swizzled<128>(warp_row() + 16 * m + lane % 16, 2 * k + lane / 16));
      }
#pragma unroll
      for (int n = 0; n < kSide / 16; ++n) {
        const int column = warp_column() + 16 * n;
        const uint32_t offset =
            kTransposed ? swizzled<128>(column + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2)
                        : swizzled<128>(column / 64 * kDepth + 16 * k + lane % 16, column % 64 / 8 + lane / 16);
        uint32_t b[4];
        load_matrices<!kTransposed>(b, shared_address(stage.weights) + offset);
#pragma unroll
        for (int m = 0; m < kSide / 16; ++m) {
          mma<T>(sums_[m] + 8 * n, a[m], b[0], b[1]);
          mma<T>(sums_[m] + 8 * n + 4, a[m], b[2], b[3]);
        }
      }
    }
  }

  // The result goes through shared memory, so that it is stored in whole lines. A thread stores the rows that it
  // copied.
  __device__ void store() const {
    constexpr int kRowBytes = 2 * Shape::kColumns;
    static_assert(Shape::kRows * kRowBytes <= sizeof(Stage));
    char* tile = reinterpret_cast<char*>(ring_);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < kSide / 16; ++m) {
#pragma unroll
      for (int i = 0; i < kSide / 2; i += 2) {
        const uint32_t offset =
            swizzled<kRowBytes>(warp_row() + 16 * m + lane / 4 + i % 4 * 4, warp_column() / 8 + i / 4);
        reinterpret_cast<uint32_t*>(tile + offset)[lane % 4] = pack_pair<T>(sums_[m][i], sums_[m][i + 1]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = own_row() + i * kRowsAtOnce;
      T* to = const_cast<T*>(head_of<T>(p_.out, first_row_ + row, head_)) + first_column_;
#pragma unroll
      for (int slab = 0; slab < Shape::kColumns / 64; ++slab) {
        const int column = 64 * slab + own_element();
        const uint4 bits = *reinterpret_cast<const uint4*>(tile + swizzled<kRowBytes>(row, column / 8));
        if (is_live_[i] && first_column_ + column < p_.columns) *reinterpret_cast<uint4*>(to + column) = bits;
      }
    }
  }

  __device__ Stage& stage(unsigned step) const { return ring_[step % Shape::kStages]; }
  __device__ static int own_row() { return threadIdx.x / 8; }
  __device__ static int own_element() { return threadIdx.x % 8 * 8; }
  __device__ static uint32_t own_offset() { return swizzled<128>(own_row(), threadIdx.x % 8); }
  __device__ static int warp_row() { return threadIdx.x / 128 * kSide; }
  __device__ static int warp_column() { return threadIdx.x / 32 % 4 * kSide; }

  const Projection& p_;
  const bool is_x_aligned_;
  Stage* const ring_;
  const int steps_;
  const int head_, first_row_, first_column_;
  const T* x_[kRowsEach];  // this thread's chunks of the first step
  const T* weights_;
  bool is_live_[kRowsEach];
  float sums_[kSide / 16][kSide / 2] = {};
};

// The weights and the skipped rows were written before the previous kernel started.
template <typename T, typename Shape, bool kTransposed>
__global__ void __launch_bounds__(Shape::kThreads) project(const __grid_constant__ Projection p, bool is_x_aligned) {
  extern __shared__ __align__(128) char memory[];
  let_next_kernel_start();
  TileProduct<T, Shape, kTransposed> product(p, is_x_aligned, memory);
  if (product.has_rows()) {
    product.start_weights();
    if (!p.is_independent) wait_for_previous_kernel();
    product.run();
  }

  // What follows must also follow the kernel before.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <typename T, typename Shape>
void launch_with(const Projection& p, const Context& context) {
  const int stages = smaller(ceil_div(p.depth, kDepth), Shape::kStages);
  const LaunchShape shape{Shape::grid(p), Shape::kThreads, stages * static_cast<int>(sizeof(typename Shape::Stage))};
  launch(p.transposed ? project<T, Shape, true> : project<T, Shape, false>, shape, context, p, loads_as_vectors(p.x));
}

}  // namespace

void launch_projection(const Projection& p, const Context& context) {
  // Large tiles read their operands less often, but there must be enough of them to fill most of the card.
  const dim3 large = LargeTile::grid(p);
  const bool is_large = p.rows > SmallTile::kRows && int64_t{large.x} * large.y >= context.card.sms / 2;
  with_activation(p.dtype, [&](auto activation) {
    using T = decltype(activation);
    is_large ? launch_with<T, LargeTile>(p, context) : launch_with<T, SmallTile>(p, context);
  });
}

}  // namespace fdops::cuda::mla
