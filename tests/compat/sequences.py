"""A batch of sequences in each of FlashAttention's layouts, and the accuracy rule's standards for it."""

import inspect
import itertools

import torch

from headway.testing.accuracy import attention_standards
from tests.compat.harness import DEVICE, ints, normal


def spelt(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters)


def bounds(counts):
    return ints(0, *itertools.accumulate(counts))


def pack(x, counts):
    return torch.cat([x[b, :n] for b, n in enumerate(counts)])


def unpack(x, counts, fill=0.0):
    return torch.nn.utils.rnn.pad_sequence(x.split(list(counts)), batch_first=True, padding_value=fill)


def scatter(x, counts, page_size):
    """Pages of NaN in a shuffled order, but for these sequences, and their table. Unused entries are -1."""
    batch, width = len(x), -(-x.shape[1] // page_size)
    table = torch.randperm(batch * width, generator=torch.Generator().manual_seed(0)).view(batch, width).to(DEVICE)
    cache = torch.full((batch * width, page_size, *x.shape[2:]), torch.nan, device=DEVICE)
    for b, n in enumerate(counts):
        at = torch.arange(n, device=DEVICE)
        cache[table[b, at // page_size], at % page_size] = x[b, :n].float()
        table[b, -(-n // page_size) :] = -1
    return cache.to(x.dtype), table.int()


class Batch:
    """q, k and v are padded, and sequence `b` has their first `rows[b]` and `keys[b]`."""

    def __init__(self, rows, keys, dtype=torch.float32, kv_heads=2, dim=16, v_dim=16):
        self.rows, self.keys = rows, keys
        self.q = normal(len(rows), max(rows), 4, dim, dtype=dtype)
        self.k = normal(len(rows), max(keys), kv_heads, dim, dtype=dtype, seed=1)
        self.v = normal(len(rows), max(keys), kv_heads, v_dim, dtype=dtype, seed=2)
        self.qv = normal(len(rows), max(rows), 4, v_dim, dtype=dtype, seed=3)

    def standards(self, causal=False, window_size=(-1, -1), attention_chunk=0, softmax_scale=None, qv=False, **others):
        rows, keys = (ints(*x)[:, None, None, None] for x in (self.rows, self.keys))
        left, right = (10**6 if x is None or x < 0 else x for x in window_size)

        def seen(i, j):
            position = i + keys - rows
            band = (j >= position - left) & (j <= position + (0 if causal else right))
            chunk = j // attention_chunk == position // attention_chunk if attention_chunk else True
            return band & chunk & (i < rows) & (j < keys)

        q, k = (torch.cat([self.q, self.qv], -1), torch.cat([self.k, self.v], -1)) if qv else (self.q, self.k)
        return attention_standards(*(x.transpose(1, 2) for x in (q, k, self.v)), seen, scale=softmax_scale, **others)

    def check(self, out, lse, gradients=None, **options):
        """`out` and `lse` are padded or packed, and `gradients` padded."""
        standards = self.standards(**options)
        if out.ndim == 3:
            out, lse = unpack(out, self.rows), unpack(lse.T, self.rows, -torch.inf).mT
            for b, n in enumerate(self.rows):  # Rows that only pad have their sink in the definition.
                standards["lse"].truth[b, :, n:] = -torch.inf
        results = {"out": out, "lse": lse} | (gradients or {})
        assert results.keys() == standards.keys()
        for name, x in results.items():
            verdict = standards[name].judge(x.transpose(1, 2) if x.ndim == 4 else x)
            assert verdict.ok, (name, verdict)

    def check_training(self, call, **options):
        """`call` takes the padded q, k and v, and any sinks."""
        inputs = {"dq": self.q, "dk": self.k, "dv": self.v} | (
            {"dsinks": options["sinks"]} if "sinks" in options else {}
        )
        leaves = [x.clone().requires_grad_() for x in inputs.values()]
        out, lse = call(*leaves)
        dout = normal(*self.qv.shape, dtype=out.dtype, seed=9)
        gradients = torch.autograd.grad(out, leaves, pack(dout, self.rows) if out.ndim == 3 else dout)
        self.check(out, lse, dict(zip(inputs, gradients, strict=True)), dout=dout.transpose(1, 2), **options)
