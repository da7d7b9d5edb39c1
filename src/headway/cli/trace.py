"""`headway trace`."""

import inspect
import itertools
import re
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from headway.cli import problems, shape
from headway.cli.flags import blaming, flag_of, once, one_of, option
from headway.cli.outputs import check_new, write_new
from headway.tracing import TooLarge, Trace
from headway.tracing.base import overview
from headway.tracing.cards import CARDS
from headway.tracing.picture import picture

_HOW_TO_PICK = "Pick programs from 0 to {last} with --program, which takes an id or a list such as 0-3,8."


def _option(panel: str, *names: str, help: str, **settings: Any) -> Any:
    return option(*names, help=help, rich_help_panel=panel, **settings)


def _ids(words: str) -> list[range]:
    ranges = []
    for word in words.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise typer.BadParameter(f"{word!r} is not an id, or a range such as 0-9.", param_hint="--program")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def _build(operator: str, flags: dict[str, Any]) -> Trace:
    build = problems.OPERATORS[one_of(operator, problems.OPERATORS, "OPERATOR")]
    given = {name: x for name, x in flags.items() if x is not None}
    for name in given:
        if name not in inspect.signature(build).parameters:
            raise typer.BadParameter(f"the trace of {operator} does not take it.", param_hint=flag_of(name))
    try:
        traced: Trace = build(**given)
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error).replace("Name a tile", "Give --tile")) from None
    return traced


def trace(
    operator: Annotated[str, typer.Argument(metavar="[OPERATOR]", help="attention, mla or depth.")] = "attention",
    batch: shape.Batch = None,
    heads: shape.Heads = None,
    kv_heads: shape.KvHeads = None,
    length: shape.Length = None,
    kv_length: shape.KvLength = None,
    kv_lengths: shape.KvLengths = None,
    head_dim: shape.HeadDim = None,
    causal: shape.Causal = None,
    scale: shape.Scale = None,
    dtype: shape.Dtype = None,
    layout: shape.Layout = None,
    v_transposed: shape.VTransposed = None,
    q_lengths: Annotated[str | None, _option("Shape", metavar="N,N,...", help="The rows that each really has.")] = None,
    window: Annotated[
        str | None, _option("Shape", metavar="LEFT,RIGHT", help="Keys seen on either side, each a count or none.")
    ] = None,
    q_offset: Annotated[int | None, _option("Shape", metavar="N", help="The key position of query 0.")] = None,
    queries: Annotated[int | None, shape.count("mla and depth: queries. The default is 1.")] = None,
    batch_invariant: Annotated[
        bool | None, _option("Shape", "--batch-invariant", help="mla: split each sequence by its own length.")
    ] = None,
    sources: Annotated[int | None, shape.count("depth: sources. The default is 4.")] = None,
    dim: Annotated[int | None, shape.count("depth: values in a row. The default is 512.")] = None,
    pass_name: Annotated[
        str,
        _option("Plan", "--pass", metavar="NAME", help="forward, delta, dkdv or dq. mla has merge, and depth logits."),
    ] = "forward",
    tile: Annotated[
        str | None, _option("Plan", metavar="QUERIESxKEYS", help="Any tile, with one portable program to each.")
    ] = None,
    backend: Annotated[str | None, _option("Plan", metavar="NAME", help="hopper or triton.")] = None,
    card: Annotated[str, _option("Plan", metavar="NAME", help=f"{', '.join(CARDS)}. The default is h100.")] = "h100",
    program: Annotated[
        list[str] | None, _option("Output", metavar="IDS", help="Show these programs tile by tile, as in 3 or 0-9,40.")
    ] = None,
    values: Annotated[bool, _option("Output", "--values", help="Run one --program on small seeded inputs.")] = False,
    json: Annotated[bool, _option("Output", "--json", help="Print JSON in place of text.")] = False,
    html: Annotated[Path | None, _option("Output", metavar="FILE", help="Write a page to step through.")] = None,
    svg: Annotated[Path | None, _option("Output", metavar="FILE", help="Write the tile map as a picture.")] = None,
) -> None:
    """Show what each program of a kernel does. It needs no GPU."""
    flags = {
        name: x for name, x in locals().items() if name not in ("operator", "program", "values", "json", "html", "svg")
    }
    listed = once(program, "--program")
    ranges = None if listed is None else _ids(listed)
    if values and (ranges is None or sum(map(len, ranges)) != 1):
        raise typer.BadParameter("it needs one --program.", param_hint="--values")
    check_new({"--html": html, "--svg": svg})
    torch.set_num_threads(1)  # its tensors are small, and threads that wait for a busy core would only slow it
    traced = _build(operator.lower(), flags | {"pass_name": pass_name.lower()})
    if values:
        traced = traced.runnable()

    count, picked, omitted = traced.totals.programs, None, None
    if ranges is not None and (last := max(ids[-1] for ids in ranges)) >= count:
        raise typer.BadParameter(f"there is no program {last}: they go from 0 to {count - 1}.", param_hint="--program")
    try:
        if ranges is not None or json:
            picked = traced.pick(itertools.chain(*ranges or [range(count)]))
    except TooLarge as error:
        picked, omitted = [], f"Only the totals are given: {error}. {_HOW_TO_PICK.format(last=count - 1)}"
    with blaming("--values", ValueError):
        numbers = traced.values(ranges[0][0]) if values and ranges else None

    if svg:  # files come first, since whatever reads the text may stop early
        drawn = (picked or []) if ranges else []
        write_new(svg, "--svg", picture(traced, drawn))
        if apart := sum(traced.sheet_number(each) != traced.sheet_number(drawn[0]) for each in drawn):
            typer.echo(f"It has the map of program {drawn[0].id}, and leaves out {apart:,} on other maps.", err=True)
    if html:
        from headway.tracing.page import MOST_LISTED, page

        held = traced.pick(traced.fitting(itertools.chain(*ranges or [range(count)]), MOST_LISTED))
        write_new(html, "--html", page(traced, held, numbers))
    if json:
        extras = {"omitted": omitted, "values": numbers and numbers.to_json()}
        typer.echo(dumps(traced.to_json(picked) | {name: x for name, x in extras.items() if x}))
    else:
        typer.echo("\n\n".join([overview(traced, picked), *([str(numbers)] if numbers else [])]))
    if omitted:
        typer.echo(omitted, err=True)
    elif ranges is None and not json and count > 1:
        typer.echo(f"\nTo see their tiles and offsets, pick programs with --program, from 0 to {count - 1}.")
