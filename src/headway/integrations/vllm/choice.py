"""vLLM has one name for a plugin's back end, and needs a class each for ordinary attention, MLA and sparse MLA."""

from typing import Any

from vllm.config import get_current_vllm_config_or_none


def __getattr__(name: str) -> Any:
    """vLLM looks `Backend` up again for each model that it builds, while that model's settings are the current ones."""
    if name != "Backend":
        raise AttributeError(name)
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is not None and model.use_mla:
        if getattr(model.hf_text_config, "index_topk", None) is not None:
            from headway.integrations.vllm.sparse import HeadwaySparseBackend

            return HeadwaySparseBackend
        from headway.integrations.vllm.latent import HeadwayMlaBackend

        return HeadwayMlaBackend
    from headway.integrations.vllm.backend import HeadwayBackend

    return HeadwayBackend
