"""The `headway` command."""

from pathlib import Path
from typing import Annotated

import typer

from headway.bench import registry

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def commands() -> None:
    """Attention kernels for NVIDIA GPUs, in Triton and Gluon."""


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help=f"A suite ({', '.join(registry.suite_names())}), a row, or a glob pattern of either. "
            "With none, a representative set.",
            show_default=False,
        ),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a line for each shape, implementation and pass to this new file."),
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every peer, not only the fastest.")] = False,
    peers: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Only these peers, as in cudnn,flash2.", show_default=False)
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the inputs and the lengths.")] = 0,
) -> None:
    """Check headway's kernels, and time them beside their peers."""
    import torch

    from headway.bench.records import RecordWriter
    from headway.bench.run import Run

    try:
        selection = registry.select(suites or [])
    except registry.SelectionError as error:
        raise typer.BadParameter(str(error), param_hint="SUITE") from None
    try:
        chosen = None if peers is None else registry.select_peers(peers, list(selection))
    except registry.SelectionError as error:
        raise typer.BadParameter(str(error), param_hint="--peers") from None
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    try:
        records = RecordWriter(json, device, {} if chosen is None else {"peers": ",".join(chosen)})
    except FileExistsError:
        raise typer.BadParameter(f"{json} exists. Remove it, or choose another name.", param_hint="--json") from None
    except OSError as error:
        raise typer.BadParameter(f"cannot create {json}: {error.strerror}.", param_hint="--json") from None

    run = Run(device, records, chosen, show_all, seed)
    env = records.env
    run.say(f"headway {env['headway']} on {env['gpu'] or 'the CPU'}, torch {env['torch']}, Triton {env['triton']}")
    if device.type != "cuda":
        torch.set_num_threads(1)  # threads that wait for a busy core make small calls a hundred times slower
        run.say("No GPU: running small shapes on one CPU core. These times say nothing about the GPU kernels.")
    if chosen is not None:
        run.say(f"Peers restricted to {', '.join(chosen)}: one that is left out may be faster.")
    for module, names in selection.items():
        registry.load(module).run_rows(names, run)
    if run.failed:
        run.say(f"headway failed on: {', '.join(dict.fromkeys(run.failed))}")
        raise typer.Exit(1)


def main() -> None:
    app(prog_name="headway")
