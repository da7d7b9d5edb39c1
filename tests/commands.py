"""Run the `headway` command in this process."""

import functools
import re
import shlex

import torch
from typer.testing import CliRunner

from headway import attention
from headway.cli import app


def bench_on_the_cpu(monkeypatch):
    """As where there is no GPU and no interpreter, which would take minutes to time."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("headway.attention", functools.partial(attention, backend="reference"))


def headway(line, *more, status=0):
    threads = torch.get_num_threads()
    result = CliRunner().invoke(app, [*shlex.split(line), *map(str, more)], catch_exceptions=False)
    torch.set_num_threads(threads)
    assert result.exit_code == status, result.output
    return result


def refusal(line, *more):
    """The error's words, without the box and the colours that typer puts round them."""
    output = headway(line, *more, status=2).output
    return " ".join(re.sub(r"\x1b\[[\d;]*m|[─-╿]", "", output).split())
