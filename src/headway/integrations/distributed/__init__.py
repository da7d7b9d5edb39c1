"""Attention on many GPUs: DTensors that are sharded by batch or by head, and a ring for long sequences."""

from headway.integrations.distributed.dtensor import register
from headway.integrations.distributed.ring import context_parallel_attention
from headway.integrations.distributed.sequence import gather_sequence, shard_sequence

__all__ = ["context_parallel_attention", "gather_sequence", "register", "shard_sequence"]
