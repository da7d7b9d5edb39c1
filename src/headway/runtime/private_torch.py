"""Every private name of PyTorch that the package uses, so that a release that moves one breaks one file.

Each is bound once, which also spares an eager call the look-ups.
"""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._library.autograd import make_autograd_impl
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

any_autocast = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
jit_tracing = torch._C._is_tracing
transforms_active = torch._C._are_functorch_transforms_active
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
# It is -1 but under forward-mode differentiation. A partial reads it each time, and costs no Python call.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")
is_fake = fake_tensor.is_fake
is_zero_tensor = Tensor._is_zerotensor

assert_on_device = torch._assert_async
assume = torch._check
# Unlike `torch.compiler.disable`, it does not import the compiler before its first call.
disable_dynamo = _disable_dynamo

register_pytree_node = _pytree.register_pytree_node
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
CheckpointFrame = torch.utils.checkpoint._CheckpointFrame
destroy_library = torch.library.Library._destroy
native_multi_head_attention = torch.ops.aten._native_multi_head_attention.default

# A build of PyTorch for the CPU lacks these two, and never comes to call them.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# What Inductor's code allocates with. It takes less than half the time of `torch.empty`.
empty_on_current_gpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def stop_allocating_to_pool(device: int, pool: tuple[int, int]) -> None:
    """A capture that fails leaves the allocator drawing on its graph's pool."""
    torch._C._cuda_endAllocateToPool(device, pool)


def version_of(x: Tensor) -> int:
    """It rises with each write in place."""
    return x._version


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run any, its own or global ones."""
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


def forward_hooks(module: torch.nn.Module) -> Any:
    return module._forward_hooks.values()


def mark_constant(function: Any) -> None:
    """As `torch.compiler.assume_constant_result` does, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True


def schema_arguments(overload: Any) -> Any:
    return overload._schema.arguments


def forget_dispatch(overload: Any) -> None:
    """Tracing resolves an operator in Python, and remembers what it found."""
    overload._dispatch_cache.clear()


def autograd_kernel(overload: Any, save: Callable[..., None] | None, backward: Callable[..., Any]) -> Any:
    """The kernel that `torch.library.register_autograd` would register, for a caller who must wrap it."""
    rules: Any = SimpleNamespace(_setup_context_fn=save, _backward_fn=backward)
    return make_autograd_impl(overload, rules)


def config_of(compiler: str) -> Any:
    """The settings of "dynamo", "functorch" or "inductor"."""
    return importlib.import_module(f"torch._{compiler}.config")


def compile_by_inductor(graph: Any, inputs: Any) -> Any:
    return importlib.import_module("torch._inductor.compile_fx").compile_fx(graph, inputs)


def wrap_inductors_timer(wrap: Callable[[Any], Any]) -> None:
    """It times each choice that Inductor tunes among."""
    benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
    benchmarker.benchmark_gpu = wrap(benchmarker.benchmark_gpu)


def lower_to_assembly(operator: Any, asm: str) -> None:
    """Have Inductor compile an elementwise operator of one tensor to this PTX."""
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    register_lowering(operator)(make_pointwise(lambda x: ops.inline_asm_elementwise(x, asm=asm)))
