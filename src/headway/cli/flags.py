"""How every command declares its flags, reads their values, and names the one at fault."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Annotated, Any, TypeVar

import typer

from headway.bench.spelling import grouping_fault

T = TypeVar("T")


def option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


AsCard = Annotated[
    str | None, option(metavar="CARD", help="On a Hopper GPU, run the code that is built for a100 or l40s.")
]


def flag_of(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


@contextlib.contextmanager
def blaming(flag: str, *errors: type[Exception]) -> Iterator[None]:
    """These errors are a bad value of the flag."""
    try:
        yield
    except errors as error:
        raise typer.BadParameter(f"{error}.", param_hint=flag) from None


def once(values: list[T] | None, flag: str, advice: str = ", with commas between its values") -> T | None:
    """For a flag that one might repeat to ask for more. The parser would keep only the last."""
    if values and len(values) > 1:
        raise typer.BadParameter(f"give it once{advice}.", param_hint=flag)
    return values[0] if values else None


def check_ungrouped(text: str, flag: str) -> None:
    if fault := grouping_fault(text):
        raise typer.BadParameter(f"{fault}.", param_hint=flag)


def one_of(text: str, known: Collection[str], flag: str) -> str:
    if text not in known:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(known)}.", param_hint=flag)
    return text


def integers(text: str, flag: str) -> list[int]:
    check_ungrouped(text, flag)
    try:
        numbers = [int(word) for word in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not whole numbers with commas between.", param_hint=flag) from None
    if not all(0 <= number < 2**31 for number in numbers):
        raise typer.BadParameter(f"each number must be from 0 to {2**31 - 1}, got {text}.", param_hint=flag)
    return numbers
