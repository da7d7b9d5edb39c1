"""Every private name of PyTorch that the package uses, so that a release that moves one breaks one file.

Each is bound once, which also spares an eager call the look-ups.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

any_autocast = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch.overrides._get_current_function_mode_stack
jit_tracing = torch._C._is_tracing
transforms_active = torch._C._are_functorch_transforms_active
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
# It is -1 but under forward-mode differentiation. A partial reads it each time, and costs no Python call.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")
# `is_grads_batched` and `torch.autograd.functional` run a backward under an older vmap than that of `torch.func`.
old_vmap_active: Callable[[], bool] = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)
is_batched = torch._C._functorch.is_batchedtensor
is_fake = fake_tensor.is_fake
is_zero_tensor = Tensor._is_zerotensor

assert_on_device = torch._assert_async
assume = torch._check
# Unlike `torch.compiler.disable`, it does not import the compiler before its first call.
disable_dynamo = _disable_dynamo

MappingKey = _pytree.MappingKey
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


# Each step opens a level and closes it. No Python runs in between, so no other thread finds it open.
_level_trials: Iterator[None] = map(torch._C._exit_dual_level, iter(torch._C._enter_dual_level, None))


def in_dual_level() -> bool:
    """A graph opens its level without telling `dual_level`. There is only ever level 0, so opening another fails."""
    if dual_level() >= 0:
        return True
    try:
        next(_level_trials)
    except RuntimeError:
        return True
    return False


def graph_began_in_dual_level() -> bool:
    """Whether the code being compiled may have been called within one. Dynamo runs this, and does not trace it."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is None or bool(tracer.output.dual_level >= 0)


mark_constant(graph_began_in_dual_level)


def schema_arguments(overload: Any) -> Any:
    return overload._schema.arguments


def forget_dispatch(overload: Any) -> None:
    """Tracing resolves an operator in Python, and remembers what it found."""
    overload._dispatch_cache.clear()


def below_autograd(overload: Any, keyset: Any, arguments: Sequence[Any]) -> Any:
    """What an operator's autograd kernel calls to compute."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def one_level_function(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function for an operator's kernel, which `torch.func` calls once for each transform.

    `torch.autograd.Function` would go through all of the transforms again.
    """
    methods["_compiled_autograd_key"] = torch.autograd.Function._compiled_autograd_key
    base = torch.autograd.function._SingleLevelFunction
    function: Any = type(name, (base,), {key: staticmethod(x) for key, x in methods.items()})
    apply: Callable[..., Any] = function.apply
    return enable_single_level_autograd_function()(apply)


@contextlib.contextmanager
def outer_transforms_recording() -> Iterator[None]:
    """An autograd function's forward turns both modes off, which would hide its call from the transforms around it."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def is_mapped(x: Tensor) -> bool:
    """Whether it stands for several tensors, under `torch.vmap` and any other transforms."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(x) and not is_batched(x):
        x = functorch.get_unwrapped(x)
    return is_batched(x)


def old_vmap_level(x: Any) -> int:
    """That of the innermost old vmap that maps `x`, or 0. PyTorch does not tell, so levels are peeled off."""
    level = 0
    while isinstance(x, Tensor) and torch._C._functorch.is_legacy_batchedtensor(x):
        level += 1
        x = old_vmap_unwrap(x, level)
    return level


def old_vmap_unwrap(x: Tensor, level: int) -> Tensor:
    """With that level's axis in front."""
    return torch._remove_batch_dim(x, level, 1, 0)


def old_vmap_wrap(x: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(x, 0, level)


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Operators just compute here, whatever traces the caller, and whatever subclass their arguments have."""
    with torch._C.DisableTorchFunction(), _disable_current_modes() if dispatch_modes() else contextlib.nullcontext():
        yield


def only_propagates(x: Tensor) -> bool:
    """Whether the caller only works out shapes, as Dynamo does, and records no operator."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return isinstance(torch.func.debug_unwrap(x), fake_tensor.FakeTensor) and get_proxy_mode() is None


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call that Dynamo traces. Within a checkpoint it would refuse any change of state, even one that is undone."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def trace_to_primitives(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """The FX graph of a function, with each operator broken down as far as PyTorch can."""
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx

    table: Any = decomposition_table
    return make_fx(function, table, tracing_mode="fake")(*inputs).graph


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
