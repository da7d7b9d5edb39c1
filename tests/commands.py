"""Run the `headway` command in this process."""

import re
import shlex

from typer.testing import CliRunner

from headway.cli import app


def headway(line, *more, status=0):
    result = CliRunner().invoke(app, [*shlex.split(line), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(line, *more):
    """The error's words, without the box and the colours that typer puts round them."""
    output = headway(line, *more, status=2).output
    return " ".join(re.sub(r"\x1b\[[\d;]*m|[─-╿]", "", output).split())
