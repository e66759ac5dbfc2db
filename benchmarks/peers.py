"""Other libraries' attention on a batch. Each gets Q already rotated and the caches already written.

They are imported on first use, so that `--skip` spares installing them. Planning on the host is never timed.
"""

import itertools

import torch

from .paged import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, Batch, Call, int32, offsets

SCALE = HEAD_DIM**-0.5


def _queries(batch: Batch) -> list[torch.Tensor]:
    return [batch.rotated(index)[0].to(torch.bfloat16).contiguous() for index in range(batch.sets)]


def _workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


class CudnnAttention:
    """cuDNN's paged attention, for sequences that all have the same number of rows."""

    def __init__(self, rows: int, lengths: list[int], table: torch.Tensor, cache: torch.Tensor) -> None:
        import cudnn

        types = cudnn.data_type
        self.handle = cudnn.create_handle()
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        self.graph = graph = cudnn.pygraph(
            io_data_type=types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=self.handle,
        )

        self.constants = {}

        def constant(values: torch.Tensor) -> object:
            node = graph.tensor(dim=list(values.shape), stride=values.stride(), data_type=types.INT32)
            self.constants[node] = values
            return node

        by_head = torch.empty(len(lengths), rows, HEADS, HEAD_DIM, device="meta").transpose(1, 2)
        self.nodes = [graph.tensor(list(t.shape), t.stride(), types.BFLOAT16) for t in (by_head, cache, cache)]
        blocks = table[:, : -(-max(lengths) // BLOCK_SIZE)].contiguous().view(len(lengths), 1, -1, 1)
        whole = lengths == [rows] * len(lengths)
        out, _ = graph.sdpa(
            **dict(zip("qkv", self.nodes, strict=True)),
            name="attention",
            generate_stats=False,
            attn_scale=SCALE,
            use_causal_mask=rows > 1 and whole,
            use_causal_mask_bottom_right=rows > 1 and not whole,
            use_padding_mask=True,
            seq_len_q=constant(int32([rows] * len(lengths)).view(-1, 1, 1, 1)),
            seq_len_kv=constant(int32(lengths).view(-1, 1, 1, 1)),
            paged_attention_k_table=constant(blocks),
            paged_attention_v_table=constant(blocks),
            paged_attention_max_seq_len_kv=blocks.shape[2] * BLOCK_SIZE,
        )
        out.set_output(True).set_dim(list(by_head.shape)).set_stride(by_head.stride()).set_data_type(types.BFLOAT16)
        self.nodes.append(out)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
        self.workspace = torch.zeros(max(graph.get_workspace_size(), 16), dtype=torch.uint8, device="cuda")

    def __call__(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        tensors = self.constants | dict(zip(self.nodes, (q, keys, values, out), strict=True))
        self.graph.execute(tensors, self.workspace, handle=self.handle)


def cudnn_paged(batch: Batch) -> Call:
    """One call for each run of sequences with the same number of rows."""
    queries, parts = _queries(batch), []
    out = torch.empty_like(queries[0])
    for rows, run in itertools.groupby(range(len(batch.rows)), batch.rows.__getitem__):
        members = list(run)
        begin, end = members[0], members[-1] + 1
        attention = CudnnAttention(rows, batch.lengths[begin:end], batch.table[begin:end], batch.caches[0][0])
        parts.append((attention, slice(batch.row_offsets[begin], batch.row_offsets[end])))

    def call(index: int) -> torch.Tensor:
        for attention, tokens in parts:
            attention(queries[index][tokens], *batch.caches[index], out[tokens])
        return out

    return call


def xqa_paged(batch: Batch) -> Call:
    """TensorRT-LLM's decode kernel, as FlashInfer ships it."""
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as xqa

    queries, rest = _queries(batch), (_workspace(), batch.table, int32(batch.lengths), max(batch.lengths))
    out = torch.empty_like(queries[0])
    return lambda i: xqa(queries[i], batch.caches[i], *rest, bmm1_scale=SCALE, out=out, kv_layout="HND")


def flashinfer_paged(batch: Batch) -> Call:
    """Its tensor-core decode, or its Hopper prefill."""
    import flashinfer

    pages = (
        int32(offsets([len(blocks) for blocks in batch.blocks])),
        int32([block for blocks in batch.blocks for block in blocks]),
        int32([(length - 1) % BLOCK_SIZE + 1 for length in batch.lengths]),
    )
    shape = (HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE)
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    if max(batch.rows) == 1:
        plan = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), "HND", use_tensor_cores=True, backend="fa2")
        plan.plan(*pages, *shape, **dtypes)
    else:
        plan = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "HND", backend="fa3")
        plan.plan(int32(batch.row_offsets), *pages, *shape, causal=True, **dtypes)
    queries = _queries(batch)
    out = torch.empty_like(queries[0])
    return lambda i: plan.run(queries[i], batch.caches[i], out=out)


def fa3_dense(batch: Batch) -> Call:
    """FlashAttention-3 on a contiguous copy of the caches, which is an easier job."""
    import fa3_fwd_interface as fa3

    def by_head(cache: torch.Tensor) -> torch.Tensor:
        return batch.unpaged(cache, slice(None)).transpose(1, 2).contiguous().transpose(1, 2)

    inputs = [
        (q.view(len(batch.rows), -1, HEADS, HEAD_DIM), *map(by_head, caches))
        for q, caches in zip(_queries(batch), batch.caches, strict=True)
    ]
    if max(batch.rows) > 1:
        return lambda i: fa3.flash_attn_func(*inputs[i], causal=True)
    lengths = int32(batch.lengths)
    return lambda i: fa3.flash_attn_with_kvcache(*inputs[i], cache_seqlens=lengths, num_splits=0)
