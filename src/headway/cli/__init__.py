"""The `headway` command."""

import typer

from headway.cli.bench import bench
from headway.cli.check import check
from headway.cli.report import report
from headway.cli.trace import trace

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def commands() -> None:
    """Attention kernels for NVIDIA GPUs, in Triton and Gluon."""


for command in (check, bench, trace, report):
    app.command()(command)


def main() -> None:
    app(prog_name="headway")
