"""The `headway` command."""

from typing import Annotated

import typer

import headway
from headway.cli.bench import bench
from headway.cli.check import check
from headway.cli.report import report
from headway.cli.trace import trace

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"headway {headway.__version__}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Attention kernels for NVIDIA GPUs, in Triton and Gluon."""


for command in (check, bench, trace, report):
    app.command()(command)


def main() -> None:
    app(prog_name="headway")
