// Prefill on Hopper: out = softmax(Q K) V on wgmma, with K and V copied by TMA straight from the paged caches,
// or from dense K and V.
//
// A persistent CTA takes pieces of up to 128 packed rows from the schedule, and walks each one's keys from the last
// backwards. Its 16 warps have these roles:
//   1 scheduler   takes the next piece, as late as it can
//   7 producers   for a 16-bit cache, one copies K, one copies V, and four bring in the next tile's Q;
//                 for an 8-bit cache, one copies K and V, two bring in Q, and four widen V to float16,
//                 and K too unless Q is split. Those four also bring in the first Q.
//   8 consumers   two warpgroups of 64 rows. Each issues the next Q K together with the last P V, and they take turns
//                 at it, so that one's softmax hides behind the other's MMAs. That loop runs on across pieces.
#include "ops/attention/cuda/consumer_sm90.cuh"
#include "ops/attention/cuda/producers_sm90.cuh"
#include "ops/attention/cuda/queries_sm90.cuh"

namespace fdops::cuda::hopper {
namespace {

template <typename C>
__device__ void init_barriers(Shared<C>& shared) {
  shared.task_ring.init(1, 1);
  shared.q_ring.init(4, kConsumerWarps);
  shared.stages[kK].ring.init(C::kWidensKeys ? 4 : 1, kConsumerWarps + (C::kSplitQ ? 4 : 0));
  shared.stages[kV].ring.init(C::kQuantized ? 4 : 1, kConsumerWarps);
  for (Stages<C>& stages : shared.stages) {
    for (Barrier& barrier : stages.landed) barrier.init(1);
  }
  shared.first_keys_landed.init(1);
  cutlass::arch::fence_barrier_init();
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_sm90(const __grid_constant__ Job job, const __grid_constant__ CacheMaps maps) {
  const Job p = specialized<C::kVariant>(job);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 32) init_barriers(shared);
  if (threadIdx.x == 64) {
    cute::prefetch_tma_descriptor(&maps.kv[kK]);
    cute::prefetch_tma_descriptor(&maps.kv[kV]);
  }
  __syncthreads();

  // The four warpgroups' registers add up to 512.
  constexpr int kConsumerRegisters = C::kDim == 256 ? 208 : C::kDim == 128 ? 200 : 192;
  constexpr int kFirstRegisters = C::kDim == 256 || (C::kDim == 128 && C::kMayTransform) ? 40 : 48;
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kFirstRegisters>();
    if (warp == 0) publish_tasks(p, shared);
    if constexpr (C::kQuantized) {
      if (warp == 1) copy_bytes(p, maps, shared);
      if (warp >= 2) stage_queries(p, shared, warp - 2);
    } else {
      if (warp == 2) copy_keys(p, maps, shared);
      if (warp == 3) copy_values(p, maps, shared);
    }
  } else if (warp < 8) {
    cutlass::arch::warpgroup_reg_dealloc<512 - kFirstRegisters - 2 * kConsumerRegisters>();
    if constexpr (C::kQuantized) {
      stage_first_queries(p, shared, warp - 4);
      widen_stages(p, shared);
    } else {
      stage_queries(p, shared, warp - 4);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<C>(p, shared).run();
  }
}

template <typename C>
CacheMaps describe_caches(const Job& p) {
  const int box_keys = smaller(p.block_size & -p.block_size, C::kKeys);
  const auto describe = [&](const void* cache) {
    constexpr cuuint32_t kBytes = C::kQuantized ? 1 : 2;
    const cuuint64_t rows = p.blocks * p.kv_heads * p.block_size;
    const cuuint64_t columns = p.head_dim;
    return tensor_map<2>(C::kQuantized ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, cache,
                         {columns, rows}, {kBytes * columns}, {128 / kBytes, static_cast<cuuint32_t>(box_keys)});
  };
  return {{describe(p.key_cache), describe(p.value_cache)}, box_keys};
}

template <typename C>
CacheMaps describe_dense_keys(const Job& p) {
  const auto describe = [&](const HeadRows& rows, int size) {
    const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
    return tensor_map<3>(CU_TENSOR_MAP_DATA_TYPE_UINT16, rows.data, {wide(size), wide(p.kv_heads), wide(p.key_tokens)},
                         {wide(2 * rows.head_stride), wide(2 * rows.token_stride)}, {64, 1, C::kKeys});
  };
  return {{describe(p.k, p.head_dim), describe(p.v, p.value_dim)}, C::kKeys};
}

template <typename C>
void launch_with(const Job& p, const Context& context) {
  static_assert(sizeof(Shared<C>) <= 227 << 10);
  const CacheMaps maps = C::kDense ? describe_dense_keys<C>(p) : describe_caches<C>(p);
  launch(prefill_sm90<C>, {dim3(p.prefill_line.shares), kThreads, sizeof(Shared<C>)}, context, p, maps);
}

template <typename T, typename Cache, int kDim>
void launch_for_variant(const Job& p, const Context& context) {
  if constexpr (std::is_same_v<T, Cache>) {
    // The sizes of latent attention's expanded form.
    if (!p.paged && kDim == 192 && p.value_dim <= 128)
      return launch_with<Config<T, T, 192, Variant::kDense, 128>>(p, context);
    if (!p.paged) return launch_with<Config<T, T, kDim, Variant::kDense>>(p, context);
  }
  if constexpr (kHasPlainKernels<T, Cache, kDim>) {
    if (!p.has_options()) return launch_with<Config<T, Cache, kDim, Variant::kPlain>>(p, context);
  }
  launch_with<Config<T, Cache, kDim, Variant::kOptions>>(p, context);
}

template <typename T, typename Cache>
void launch_for_head_dim(const Job& p, const Context& context) {
  if (p.widest_dim() <= 64) return launch_for_variant<T, Cache, 64>(p, context);
  if (p.widest_dim() <= 96) return launch_for_variant<T, Cache, 96>(p, context);
  if (p.widest_dim() <= 128) return launch_for_variant<T, Cache, 128>(p, context);
  if (p.widest_dim() <= 192) return launch_for_variant<T, Cache, 192>(p, context);
  launch_for_variant<T, Cache, 256>(p, context);
}

}  // namespace
}  // namespace fdops::cuda::hopper

void fdops::cuda::launch_prefill_sm90(const Job& p, const Context& context) {
  with_types(p, [&](auto activation, auto stored) {
    hopper::launch_for_head_dim<decltype(activation), decltype(stored)>(p, context);
  });
}
