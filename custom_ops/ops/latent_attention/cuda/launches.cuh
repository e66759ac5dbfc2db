// The kernels of one call of latent attention, in order. op.h defines the absorbed and the expanded form.
//
//   choose*   picks the sequences that are quicker in the expanded form, as far as scratch has room for their keys
//   append    writes the new tokens into the cache, rotates Q, and plans the absorbed kernel's work
//   gather*   lays the chosen sequences' cached tokens end to end
//   GEMM*     expands those into each head's K and V. It is a grouped one, since only the device knows its rows.
//   dense*    the kernels of dense attention, which write the chosen sequences' output
//   project   absorbs K_h into the other sequences' queries, beside the kernel before
//   absorbed  attends those to the cache, on paged attention's schedule
//   finish    paged attention's: merges the tiles that were cut, zeroes the padding, and turns bad metadata into NaN
//   project   multiplies the results by V_h
//
// Those with a star are launched only if max_query_len allows a sequence that is long enough.
#pragma once

#include "ops/attention/cuda/launches.cuh"
#include "ops/gemm/tiles.h"
#include "ops/latent_attention/cuda/plan.h"

namespace fdops::cuda::mla {

// The absorbed kernels cut a cached token into slabs of 64 dimensions: these, and one for the rotated part.
constexpr int kLatentSlabs = kMaxLatent / 64;
static_assert(kMaxRope == 64);

// The scratch of the absorbed form, in the activations' dtype. A row is one head of one token.
struct Absorbed {
  uint16_t* latents;  // [rows, latent]: the queries, until the results replace them
  uint16_t* ropes;    // [rows, rope]
};

// The scratch of the expanded form.
struct Expanded {
  int capacity;          // in keys. 0: no sequence is expanded, and the rest is null.
  int32_t* key_offsets;  // [batch + 1], where a sequence that is absorbed has no keys
  bool* has_sequence;    // [batch]
  bool* has_token;       // [tokens]
  uint16_t* q;           // [tokens, heads, rope + nope]
  uint16_t* latents;     // [capacity, latent]
  uint16_t* kv;          // [capacity, heads, rope + nope + value]: K with its rotated part first, then V
  // The rows of the GEMM, which choose lists.
  int tile_m;
  GroupRows* row_tiles;
  int* row_tile_count;
};

struct LatentJob {
  Job job;  // of the absorbed form. Its `out` is absorbed.latents, and it skips the expanded sequences.
  int latent, rope, nope, value;
  Absorbed absorbed;
  Expanded expanded;

  FDOPS_HOST_DEVICE int expanded_dims() const { return rope + nope + value; }
};

// The job for the kernels that serve both forms.
__device__ __forceinline__ Job with_all_sequences(const LatentJob& call) {
  Job p = specialized<Variant::kLatent>(call.job);
  p.skipped = nullptr;
  return p;
}

// The weights of a projection that is still to come: a run of bytes for each head.
struct NextWeights {
  const char* first;
  int64_t stride;
  int bytes;

  // Asks the L2 cache for them, as one of the eight warps of one of `ctas` CTAs.
  __device__ void prefetch(int heads, int cta, int ctas, int warp) const {
    for (int head = cta; head < heads && threadIdx.x % 32 == 0; head += ctas) {
      prefetch_to_l2(first + head * stride + warp * (bytes / 8), bytes / 8);
    }
  }
};

// out[row, head] = x[row, head] times that head's matrix.
struct Projection {
  fdops_dtype dtype;
  int rows, heads;
  int depth, columns;  // multiples of 16
  HeadRows x;
  HeadRows weights;          // their rows, a token_stride apart and aligned to 16 bytes
  bool transposed;           // a head's weights are [columns, depth], and else [depth, columns]
  HeadRows out;              // aligned to 16 bytes
  const bool* skipped_rows;  // optional
  // Whether it can run beside the kernel before. That one must neither write the inputs nor use the output, and all
  // earlier kernels must be complete when it lets this one start.
  bool is_independent;
};

void launch_choose(const LatentJob& call, const Context& context);
void launch_append(const LatentJob& call, const NextWeights& key_weights, const Context& context);
void launch_gather(const LatentJob& call, const Context& context);
void launch_projection(const Projection& projection, const Context& context);

// Each has one CTA on each SM.
void launch_absorbed_sm80(const LatentJob& call, const Context& context);
void launch_absorbed_sm90(const LatentJob& call, const NextWeights& value_weights, const Context& context);

// Calls run(T{}, Cache{}) with the types of the job's activations and cache.
template <typename Run>
void with_latent_types(const Job& p, Run run) {
  with_activation(p.dtype, [&](auto activation) {
    p.cache_dtype == p.dtype ? run(activation, activation) : run(activation, __nv_fp8_e4m3{});
  });
}

}  // namespace fdops::cuda::mla
