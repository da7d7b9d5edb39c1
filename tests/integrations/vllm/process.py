"""Make a process fit to import vLLM: it contacts nothing, finds headway's entry point, and needs no GPU."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import tomllib
import traceback
import types
from pathlib import Path

import torch

from headway.runtime import private_triton

GPU = torch.cuda.is_available()
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# With an empty list of devices vLLM keeps its Triton kernels, and so its GPU runner, though no driver is active.
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


def platform():
    return None if GPU else f"{__package__}.cpu_platform.Platform"


def install_entry_points(folder):
    """Those of pyproject.toml, as pip would, and one for the tests' platform."""
    groups = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["vllm.platform_plugins"] = {"headway_tests": f"{__name__}:platform"}
    lines = (line for name, group in groups.items() for line in (f"[{name}]", *map(" = ".join, group.items())))
    info = folder / "headway_tests-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: headway-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))
    sys.path.append(str(folder))


def stand_in_for_xgrammar():
    """vLLM imports this large package, and calls it only for structured output."""

    def attribute(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})

    for name in ("xgrammar", "xgrammar.openai_tool_call_schema", "xgrammar.structural_tag"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__getattr__ = attribute


@functools.cache
def prepare(folder):
    os.environ.update(ENVIRONMENT | ({} if GPU else WITHOUT_GPU), VLLM_CACHE_ROOT=str(folder))
    torch.set_num_threads(1)
    install_entry_points(folder)
    if importlib.util.find_spec("xgrammar") is None:
        stand_in_for_xgrammar()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or each kind of model would import vLLM anew


def call(folder, name, args, kwargs):
    try:
        prepare(folder)
        module, function = name.split(".")
        with contextlib.nullcontext() if GPU else private_triton.quick_interpreter():
            return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*args, **kwargs)
    except BaseException:
        traceback.print_exc()
        raise
