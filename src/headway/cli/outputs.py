"""Files that a command writes. None is ever written over."""

import os
from collections.abc import Mapping
from pathlib import Path

import typer


def refusal(path: Path, flag: str, error: OSError) -> typer.BadParameter:
    if isinstance(error, FileExistsError):
        return typer.BadParameter(f"{path} exists. Remove it, or choose another name.", param_hint=flag)
    return typer.BadParameter(f"cannot create {path}: {error.strerror}.", param_hint=flag)


def check_new(paths: Mapping[str, Path | None]) -> None:
    """By flag, before any work is done."""
    taken: dict[str, str] = {}
    for flag, path in paths.items():
        if path is None:
            continue
        if (other := taken.setdefault(os.path.abspath(path), flag)) != flag:
            raise typer.BadParameter(f"{other} is to write {path} too.", param_hint=flag)
        try:
            path.touch(exist_ok=False)
            path.unlink()
        except OSError as error:
            raise refusal(path, flag, error) from None


def write_new(path: Path, flag: str, content: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise refusal(path, flag, error) from None
    typer.echo(f"Wrote {path}", err=True)
