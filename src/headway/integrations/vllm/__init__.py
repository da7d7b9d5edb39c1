"""headway as an attention back end of vLLM.

Every vLLM process calls `register`, through an entry point, whichever back end it uses. So this module only leaves a
name with vLLM, which imports the rest if that name is chosen.
"""

__all__ = ["register"]


def register() -> None:
    """Take the name CUSTOM among vLLM's attention and MLA prefill back ends, unless another plugin has it."""
    try:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # an older vLLM, which an error here would keep from starting
        return
    # 0.36 can also add a name, but a spawned engine unpickles its settings before its plugins could add that name.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.choice.Backend")
    if not MLAPrefillBackendEnum.CUSTOM.is_overridden():
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.latent_prefill.HeadwayMlaPrefill")
