"""headway as the attention of transformers' models."""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError("this integration needs transformers 5.17 or later: pip install 'transformers>=5.17'") from error

from headway.integrations.transformers.attention import attend, attend_to_batch
from headway.integrations.transformers.batching import PAGED_NAME, watch_managers
from headway.integrations.transformers.calls import NAME, watch_models, watch_switches
from headway.integrations.transformers.mask import make_mask
from headway.integrations.transformers.patterns import watch_makers

__all__ = ["register"]


def register() -> None:
    """Let models take `attn_implementation="headway"`. Calling it again does no harm."""
    AttentionInterface.register(NAME, attend)
    AttentionInterface.register(PAGED_NAME, attend_to_batch)
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    watch_switches()
    watch_makers()
    watch_managers()
