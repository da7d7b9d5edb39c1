"""Drive one of vLLM's own attention layers as its runner does under a CUDA graph."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

NAME = "layers.0.attn"
REQUESTS = 4


class Runner(ABC):
    """The metadata is built once, as if for decodes alone. After that only the values in its buffers change.

    Each request has so many `pages`. Every step is padded to `tokens`, and to `REQUESTS`.
    """

    def __init__(self, config, builder, device, page_size, pages, tokens, causal=True):
        self.config, self.builder, self.page_size, self.graph = config, builder, page_size, None
        ints = partial(torch.zeros, dtype=torch.int32, device=device)
        self.bounds, self.lengths, self.slots = ints(REQUESTS + 1), ints(REQUESTS), ints(tokens).long() - 1
        self.pages = torch.randperm(REQUESTS * pages, generator=torch.Generator().manual_seed(0)).view(REQUESTS, -1)
        batch = CommonAttentionMetadata(
            query_start_loc=self.bounds,
            query_start_loc_cpu=None,
            seq_lens=self.lengths,
            num_reqs=REQUESTS,
            num_actual_tokens=tokens,
            max_query_len=1,
            max_seq_len=1,
            block_table_tensor=self.pages.int().to(device),
            slot_mapping=self.slots,
            causal=causal,
        )
        self.step = builder.build_for_cudagraph_capture(batch)

    @abstractmethod
    def call_layer(self):
        """Its output for the inputs in this runner's buffers."""

    def forward(self):
        with set_forward_context({NAME: self.step}, self.config, slot_mapping={NAME: self.slots}):
            return self.call_layer()

    def capture(self):
        self.forward()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = self.forward()

    def slots_of(self, spans):
        """A span holds the positions that its request brings. Gives each token's request, position and slot."""
        requests, positions = torch.tensor([(b, at) for b, span in enumerate(spans) for at in span]).T
        pages = self.pages[requests, positions // self.page_size]
        return requests, positions, pages * self.page_size + positions % self.page_size

    def schedule(self, spans):
        """Write the next step's metadata. Gives each token's request and position."""
        spans = [*spans, *[range(0)] * (REQUESTS - len(spans))]
        requests, positions, places = self.slots_of(spans)
        self.bounds.copy_(torch.tensor([0, *map(len, spans)]).cumsum(0))
        self.lengths.copy_(torch.tensor([span.stop * bool(span) for span in spans]))
        self.slots.fill_(-1)[: len(places)] = places
        return requests, positions

    def replay(self, tokens):
        """The step's output for its first `tokens`, which are not padding."""
        if self.graph:
            self.graph.replay()
        out = (self.out if self.graph else self.forward()).cpu()
        assert not out[tokens:].any(), "the rows of the padding must be 0"
        return out[:tokens]
