"""A platform on which vLLM's wheel runs with no GPU, and with none of its compiled files."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """vLLM's CPU platform ignores the chosen back end. This one takes it, and checks it as an H100's would."""
        wanted = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**wanted):
            raise ValueError(f"{selected_backend.name}: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.cpu_worker.Worker"
        with mock.patch.object(type(vllm_config.model_config), "use_mla", False):  # or prompts would not be cut
            super().check_and_update_config(vllm_config)
