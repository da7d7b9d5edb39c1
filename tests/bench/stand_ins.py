"""The peers' packages in plain PyTorch, with the real ones' keywords and layouts, for a machine with no GPU."""

import sys
from types import SimpleNamespace

import torch

import headway
from headway.bench import packages


def attend(q, k, v, scale=None, causal=False, window=(None, None), softcap=0.0, sinks=None):
    """One sequence of `[L, H, D]`, whose last query meets its last key."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = torch.einsum("qhd,khd->hqk", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    s = softcap * (s / softcap).tanh() if softcap else s
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (len(q) + len(k) if side is None or side < 0 else side for side in window)
    s = s.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    s = s if sinks is None else torch.cat([s, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    out = torch.einsum("hqk,khd->qhd", s.softmax(-1)[..., : len(k)], v)
    return out.to(torch.bfloat16 if q.itemsize == 1 else q.dtype)


def batched(q, k, v, cu_q=None, cu_k=None, table=None, lengths=None, **options):
    if table is not None:
        k, v = ([x.float()[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths, strict=True)] for x in (k, v))
    if cu_q is None:
        return torch.stack([attend(*each, **options) for each in zip(q, k, v, strict=True)])
    q, k, v = (x if cu is None else x.split(cu.diff().tolist()) for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k)))
    return torch.cat([attend(*each, **options) for each in zip(q, k, v, strict=True)])


class Flash3:
    """A build with no cap. It insists on metadata wherever sequences vary, made for the very call."""

    paged_splits = 0

    @staticmethod
    def get_scheduler_metadata(*sizes, num_splits, cu_seqlens_q=None, cu_seqlens_k=None, page_size=None, **mask):
        return (*sizes[:-1], sizes[-1].tolist(), num_splits, page_size, mask)

    @staticmethod
    def _attend(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, page_table=None, seqused_k=None, **more):
        if more.get("softcap"):
            raise RuntimeError("This flash attention build does not support tanh softcapping.")
        if more.get("q_v") is not None:
            q, k = torch.cat([q, more["q_v"]], -1), torch.cat([k, v], -1)
        options = {"causal": more["is_causal"], "window": (more["window_size_left"], more["window_size_right"])}
        placing = cu_seqlens_q, cu_seqlens_k, page_table, seqused_k
        return batched(q, k, v, *placing, scale=more.get("softmax_scale"), **options)

    @classmethod
    def fwd(cls, q, k, v, *, scheduler_metadata, num_splits, **more):
        mask = {name: more[name] for name in ("is_causal", "window_size_left", "window_size_right")}
        kind, expected = (q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1], q.dtype), None
        if "page_table" in more:
            rows = int(more["cu_seqlens_q"].diff().max()) if "cu_seqlens_q" in more else q.shape[1]
            sizes = len(more["page_table"]), rows, more["page_table"].shape[1] * k.shape[1]
            expected = (*sizes, *kind, more["seqused_k"].tolist(), cls.paged_splits, k.shape[1], mask)
        elif "cu_seqlens_k" in more:
            lengths = more["cu_seqlens_k"].diff().tolist()
            expected = (len(lengths), more["max_seqlen_q"], more["max_seqlen_k"], *kind, lengths, 0, None, mask)
        assert (num_splits, scheduler_metadata) == (cls.paged_splits if "page_table" in more else 0, expected)
        return cls._attend(q, k, v, **more), torch.empty(0), None, None

    @classmethod
    def bwd(cls, dout, q, k, v, out, lse, dq, dk, dv, *, deterministic, **more):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            gradients = torch.autograd.grad(cls._attend(*leaves, **more), leaves, dout)
        for buffer, gradient in zip((dq, dk, dv), gradients, strict=True):
            buffer.copy_(gradient)


def flash4(q, k, v, *, softmax_scale=None, causal, window_size=(None, None), learnable_sink=None, softcap=0.0, **more):
    placing = [more.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k", "page_table", "seqused_k")]
    assert more.keys() <= {"max_seqlen_q", "max_seqlen_k", "deterministic"}
    options = {"causal": causal, "window": window_size, "softcap": softcap, "sinks": learnable_sink}
    return batched(q, k, v, *placing, scale=softmax_scale, **options), None


def xqa(
    q, caches, workspace, table, lengths, longest, *, bmm1_scale, window_left, kv_layout, q_len_per_req=1, mask=None
):
    assert longest == lengths.max() and not workspace[: 1 << 20].any()
    if q_len_per_req > 1:
        assert (mask.dtype, mask.shape) == (torch.uint16, (len(table), q_len_per_req, 2))
        assert mask[-1].tolist() == [[2 ** (i + 1) - 1, 0] for i in range(q_len_per_req)]
    k, v = (x if kv_layout == "NHD" else x.transpose(1, 2) for x in caches)
    options = {"scale": bmm1_scale, "causal": True, "window": (window_left, 0)}
    return batched(q.unflatten(0, (-1, q_len_per_req)), k, v, None, None, table, lengths, **options).flatten(0, 1)


class FlashInferMla:
    def __init__(self, workspace, backend):
        self.planned = None

    def plan(self, **planned):
        self.planned = SimpleNamespace(**planned)

    def run(self, q, q_rotary, cache, cache_rotary, ckv_scale=None, kpe_scale=None):
        p = self.planned
        assert cache.dtype == p.kv_data_type and (ckv_scale is None) == (cache.itemsize == 2)
        v = cache.float()[:, :, None] * (ckv_scale or 1)
        k = torch.cat([v, cache_rotary.float()[:, :, None] * (kpe_scale or 1)], -1)
        q, table = torch.cat([q, q_rotary], -1), p.kv_indices.split(p.kv_indptr.diff().tolist())
        q = q.split(p.qo_indptr.diff().tolist())
        return batched(q, k, v, None, None, table, p.kv_len_arr, scale=p.sm_scale, causal=p.causal).flatten(0, 1)


def over_lists(q, keys, scale, v_dim):
    return ((q.float() @ keys.float().mT * scale).softmax(-1) @ keys[..., :v_dim].float()).bfloat16()


def flashmla_prefill(q, kv, indices, scale, v_dim, *, use_legacy):
    assert use_legacy and q.ndim == 3 and kv.shape[1] == indices.shape[1] == 1 and indices.shape[2] % 128 == 0
    return over_lists(q, kv[indices[:, 0], 0], scale, v_dim), None, None


def flashmla(q, cache, table, lengths, v_dim, schedule, *, softmax_scale, causal, use_legacy, **fp8):
    if "indices" in fp8:
        assert use_legacy and cache.dtype == torch.float8_e4m3fn and fp8["is_fp8_kvcache"] and not causal
        keys = headway.dequantize_latents(cache.view(torch.uint8).flatten(0, 2), None, torch.float32)
        return over_lists(q, keys[fp8["indices"]], softmax_scale, v_dim), None
    assert use_legacy and cache.shape[1:3] == (64, 1) and q.dtype == cache.dtype
    if fp8:
        assert fp8["is_fp8_kvcache"] and schedule.tile_scheduler_metadata == q.shape[1] * q.shape[2]
        q, cache = q.float() * fp8["descale_q"], cache.float() * fp8["descale_k"]
    out = batched(q, cache, cache[..., :v_dim], None, None, table, lengths, scale=softmax_scale, causal=causal)
    return out.bfloat16(), None


MODULES = {
    packages.FLASH3: SimpleNamespace(),
    packages.FLASH4: SimpleNamespace(flash_attn_func=flash4, flash_attn_varlen_func=flash4),
    "flashinfer.decode": SimpleNamespace(trtllm_batch_decode_with_kv_cache=xqa),
    "flashinfer.mla": SimpleNamespace(BatchMLAPagedAttentionWrapper=FlashInferMla),
    "flash_mla": SimpleNamespace(
        has_legacy=lambda: True,
        get_mla_metadata=lambda: (SimpleNamespace(), None),
        get_mla_decoding_metadata=lambda lengths, rows, kv_heads, is_fp8_kvcache, use_legacy: (rows, None),
        flash_mla_with_kvcache=flashmla,
        flash_mla_sparse_fwd=flashmla_prefill,
    ),
}


def install(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(packages, "import_failure", lambda module: None if module in MODULES else "absent")
    monkeypatch.setattr(torch.ops, "flash_attn_3", Flash3, raising=False)
