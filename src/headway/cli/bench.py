"""`headway bench`."""

import enum
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headway.bench import registry
from headway.bench.saved import Unreadable
from headway.cli import outputs, shape
from headway.cli.flags import AsCard, blaming, flag_of, integers, once, option

if TYPE_CHECKING:
    from headway.bench.dense.workloads import Workload

_DENSE, _JAX = "headway.bench.dense", "headway.bench.jax"
_TORCH_ONLY = ("models", "hot", "fp8", "variants", "random")
_NOT_OF_THE_SHAPE = (
    "suites",
    "json",
    "show_all",
    "peers",
    "seed",
    "inputs",
    "backend",
    "plans",
    "framework",
    "as_card",
    "shapes",
)


class Framework(enum.StrEnum):
    torch = "torch"
    jax = "jax"


class InputKind(enum.StrEnum):
    normal = "normal"
    peaked = "peaked"


class Backend(enum.StrEnum):
    hopper = "hopper"
    triton = "triton"


def _own_workloads(flags: dict[str, Any], file: Path | None) -> list["Workload"]:
    given = {name: value for name, value in flags.items() if value is not None}
    if not given and file is None:
        return []
    from headway.bench.dense import own, shape_file

    if given and file is not None:
        raise typer.BadParameter("--shapes gives each shape whole.", param_hint=flag_of(next(iter(given))))
    if "kv_lengths" in given:
        given["kv_lengths"] = tuple(integers(given["kv_lengths"], "--kv-lengths"))
    if file is None:
        try:
            return [own.workload_of(**given)]
        except own.ShapeError as error:
            raise typer.BadParameter(f"{error}.", param_hint=flag_of(error.field)) from None
    with blaming("--shapes", Unreadable):
        workloads, warnings = shape_file.read_shapes(file)
    for warning in warnings:
        typer.echo(warning, err=True)
    return workloads


def _check_for_jax(rows: set[str], own: list["Workload"]) -> None:
    suites = {name: members for name, members in registry.load(_DENSE).suites().items() if name not in _TORCH_ONLY}
    if rows.difference(*suites.values()):
        raise typer.BadParameter(f"--framework jax has only the suites {', '.join(suites)}.", param_hint="SUITE")
    if any(workload.fp8 for workload in own):
        raise typer.BadParameter("--framework jax has no fp8.", param_hint="--dtype")
    if any(workload.layout != "bshd" or workload.v_transposed for workload in own):
        raise typer.BadParameter("JAX has only the layout bshd, with v as it is.", param_hint="--framework")
    for field in ("v_dim", "window"):
        if any(getattr(workload, field) for workload in own):
            raise typer.BadParameter("it is for --framework torch.", param_hint=flag_of(field))
    with blaming("--framework", ImportError, RuntimeError):
        importlib.import_module(_JAX).check_devices()


def _attending(selection: dict[str, list[str]], suites: list[str], flag: str) -> dict[str, list[str]]:
    """The rows that time `headway.attention`, for a flag that means nothing to others. Asking for those is an error."""
    from headway.bench.dense.preparation import WORKLOAD

    others = [row for module, rows in selection.items() if module != _DENSE for row in rows]
    rows = [row for row in selection.get(_DENSE, ()) if row != WORKLOAD.name]
    if suites and (others or not rows or WORKLOAD.name in suites):
        row = others[0] if others else WORKLOAD.name
        raise typer.BadParameter(f"it is for rows of dense attention, and {row} is not one.", param_hint=flag)
    if len(rows) < len(selection.get(_DENSE, ())):
        typer.echo(f"{WORKLOAD.name} is left out: {flag} does not apply to it.", err=True)
    return {_DENSE: rows} if rows else {}


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help=f"A suite ({', '.join(registry.suite_names())}), a row, or a glob pattern of either. "
            "With none, a sample of models, and host.",
            show_default=False,
        ),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a line for each shape, implementation and pass to this new file."),
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every peer, not only the fastest.")] = False,
    peers: Annotated[list[str] | None, option(metavar="NAMES", help="Only these peers, as in cudnn,flash2.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Seed of the inputs, the lengths and the random suite.")
    ] = 0,
    inputs: Annotated[
        InputKind, typer.Option(case_sensitive=False, help="With peaked: scores with a standard deviation of 8.")
    ] = InputKind.normal,
    backend: Annotated[Backend | None, option(case_sensitive=False, help="Hold headway to this back end.")] = None,
    plans: Annotated[bool, typer.Option("--plans", help="Also time each tiling that the planner passed over.")] = False,
    framework: Annotated[
        Framework,
        typer.Option(case_sensitive=False, help="With jax: dense rows under jit, beside JAX's own attention."),
    ] = Framework.torch,
    as_card: AsCard = None,
    shapes: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your own shapes, one to a row of a CSV file.", rich_help_panel="Shape"),
    ] = None,
    batch: shape.Batch = None,
    heads: shape.Heads = None,
    kv_heads: shape.KvHeads = None,
    length: shape.Length = None,
    kv_length: shape.KvLength = None,
    kv_lengths: shape.KvLengths = None,
    head_dim: shape.HeadDim = None,
    v_dim: shape.VDim = None,
    causal: shape.Causal = None,
    window: shape.Window = None,
    scale: shape.Scale = None,
    dtype: shape.Dtype = None,
    layout: shape.Layout = None,
    v_transposed: shape.VTransposed = None,
) -> None:
    """Check headway's kernels, and time them beside their peers."""
    flags = {name: x for name, x in locals().items() if name not in _NOT_OF_THE_SHAPE}
    import torch

    from headway.bench.records import RecordWriter
    from headway.bench.run import Run
    from headway.runtime.card import refusal
    from headway.testing.environment import default_device, stand_in_for

    if as_card is not None:
        if framework is Framework.jax:
            raise typer.BadParameter("it is for --framework torch.", param_hint="--as-card")
        with blaming("--as-card", ValueError):
            stand_in_for(as_card.lower())
    named_peers = once(peers, "--peers")
    own = _own_workloads(flags, once(shapes, "--shapes", ", with all the shapes in one file"))
    with blaming("SUITE", registry.SelectionError):
        selection = registry.select(suites or []) if suites or not own else {}
    device = default_device()
    dense, peaked = _DENSE, inputs is InputKind.peaked
    for flag in (flag for flag, x in (("--inputs", peaked), ("--backend", backend), ("--plans", plans)) if x):
        if framework is Framework.jax:
            raise typer.BadParameter("it is for --framework torch.", param_hint=flag)
        selection = _attending(selection, suites or [], flag)
        if flag != "--inputs" and (reason := refusal(backend or "triton", device)):
            raise typer.BadParameter(f"the {backend or 'triton'} back end cannot run: {reason}.", param_hint=flag)
    if peaked and any(workload.scale == 0 for workload in own):
        raise typer.BadParameter("scores cannot be peaked with a scale of 0.", param_hint="--inputs")
    if framework is Framework.jax:
        _check_for_jax(set().union(*selection.values()) if suites else set(), own)
        rows = selection[_DENSE] if suites else list(registry.load(_JAX).DEFAULT_ROWS)
        dense, selection = _JAX, {_JAX: rows} if selection else {}
    modules = [*selection, *[dense] * bool(own)]
    chosen = registry.older_peers(modules) if as_card else None
    with blaming("--peers", registry.SelectionError):
        chosen = chosen if named_peers is None else registry.select_peers(named_peers, modules)
    tags = {"peers": chosen and ",".join(chosen), "as_card": as_card and as_card.lower()}
    try:
        records = RecordWriter(json, device, {name: x for name, x in tags.items() if x})
    except OSError as error:
        assert json is not None
        raise outputs.refusal(json, "--json", error) from None

    run = Run(device, records, chosen, show_all, seed, peaked, backend and backend.value, plans)
    env = records.env
    run.say(f"headway {env['headway']} on {env['gpu'] or 'the CPU'}, torch {env['torch']}, Triton {env['triton']}")
    if device.type != "cuda":
        torch.set_num_threads(1)  # threads that wait for a busy core make small calls a hundred times slower
        run.say("No GPU: running small shapes on one CPU core. These times say nothing about the GPU kernels.")
    if backend:
        run.say(f"headway is held to its {backend} back end.")
    if chosen is not None:
        run.say(f"Peers restricted to {', '.join(chosen)}: one that is left out may be faster.")
    for module, names in selection.items():
        registry.load(module).run_rows(names, run)
    if own:
        importlib.import_module(_JAX if framework is Framework.jax else f"{_DENSE}.own").run_own(own, run)
    if run.failed:
        run.say(f"headway failed on: {', '.join(dict.fromkeys(run.failed))}")
        raise typer.Exit(1)
