"""Run every causal model of the installed transformers under headway, beside eager attention.

Each is shrunk and random, and is run padded and packed, as it is and compiled, and for a step from its cache. Results
are appended to a file, and a second run with that file goes on where the first stopped. The exit status is 1 if any
result is wrong or any error does not name its cause.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import json
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from tiny_models import tiny_model
from torch import Tensor
from transformers import masking_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headway.dense import ops
from headway.integrations.transformers import register

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, TOLERANCE = 12, 2e-4
POSITIONS = [[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4], [0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7, 8]]
CASES = ("padded", "packed", "packed with a cache", "cached step", "padded, compiled", "packed, compiled")
# The first three meet the target, and the next two say that eager attention gives nothing to compare with.
VERDICTS = ("matches", "kept apart", "refused", "eager fails", "not built", "timed out", "WRONG", "ERROR")


class TimedOut(BaseException):
    """Not an `Exception`, which the libraries would catch."""


@contextlib.contextmanager
def deadline(seconds: int) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise TimedOut

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


@contextlib.contextmanager
def quick_attention() -> Iterator[None]:
    """With no GPU, the reference back end. The interpreter would take minutes over each model."""
    attend = ops.attend

    def by_reference(q: Tensor, k: Tensor, v: Tensor, extras: Any, options: Any, *rest: Any) -> Any:
        return attend(q, k, v, extras, options._replace(backend="reference"), *rest)

    with mock.patch.object(ops, "attend", attend if DEVICE == "cuda" else by_reference):
        yield


@contextlib.contextmanager
def eager_within_documents() -> Iterator[None]:
    """Give eager attention the documents, in the models that do not hand their positions to their masks."""
    ids = (torch.tensor(POSITIONS, device=DEVICE) == 0).cumsum(1)

    def make(**request: Any) -> Any:
        function = masking_utils.and_masks(request["mask_function"], masking_utils.packed_sequence_mask_function(ids))
        return masking_utils.eager_mask(**request | {"mask_function": function, "allow_is_bidirectional_skip": False})

    with mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=make):
        yield


def logits(model: Any, case: str, cache: bool | None = None) -> Tensor:
    """At every position, the padded ones too."""
    torch.manual_seed(0)
    ids = torch.randint(10, 50, (2, LENGTH)).to(DEVICE)
    if case.startswith("packed"):
        cache = "cache" in case if cache is None else cache
        return model(input_ids=ids, position_ids=torch.tensor(POSITIONS, device=DEVICE), use_cache=cache).logits
    real = torch.ones_like(ids)
    real[0, :3] = 0
    if case == "cached step":
        options = {"do_sample": False, "max_new_tokens": 2, "min_new_tokens": 2, "disable_compile": True}
        result = model.generate(ids, attention_mask=real, **options, return_dict_in_generate=True, output_logits=True)
        return torch.stack(result.logits)
    real[1, -2:] = 0
    return model(input_ids=ids, attention_mask=real, use_cache=False).logits


def compiled(model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend="eager")


def distance(ours: Tensor, truth: Tensor) -> float:
    return float(((ours - truth).abs().max() / truth.abs().max()).nan_to_num(torch.inf))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def failure(error: Exception) -> tuple[str, str]:
    """An error names its cause if headway raised it on purpose, and says what it cannot do or does not know."""
    named = str(error).startswith(("headway cannot", "headway does not know"))
    return "refused" if named else "ERROR", summary(error)


def judge(eager: Any, build: Callable[[], Any], case: str) -> tuple[str, str]:
    try:
        truth = logits(eager, case, cache=False)
        if not truth.isfinite().all() or not truth.any():
            return "eager fails", "its logits are 0 or not finite"
    except Exception as error:
        return "eager fails", summary(error)
    try:
        ours = logits(compiled(build()) if "compiled" in case else build(), case)
    except Exception as error:
        try:
            logits(compiled(eager) if "compiled" in case else eager, case)
        except Exception as its_own:
            return "eager fails", summary(its_own)
        return failure(error)
    if (off := distance(ours, truth)) < TOLERANCE:
        return "matches", ""
    if case.startswith("packed"):
        with eager_within_documents():
            if distance(ours, logits(eager, case)) < TOLERANCE:
                return "kept apart", ""
    return "WRONG", f"off by {off:.2g} of the largest logit"


def sweep_model(
    name: str, cases: tuple[str, ...] = CASES, seconds: int = 120, size: int = 30_000_000
) -> dict[str, Any]:
    """A verdict and a detail for each case, and whether the model reached headway at all."""
    register()
    results, reached = dict.fromkeys(cases, ("timed out", "")), False
    with contextlib.suppress(TimedOut), deadline(seconds), torch.no_grad(), quick_attention():
        try:
            eager = tiny_model(name, "eager", size).to(DEVICE)
        except Exception as error:
            return {"model": name, "reached": False, "results": dict.fromkeys(cases, ("not built", summary(error)))}

        @functools.cache
        def build() -> Any:
            model = tiny_model(name, "headway", size)
            model.load_state_dict(eager.state_dict())
            return model.to(DEVICE)

        for case in cases:
            if "compiled" in case:
                results[case] = judge(eager, build, case)
                continue
            with mock.patch.object(ops, "attend", side_effect=ops.attend) as calls:
                results[case] = judge(eager, build, case)
            reached |= calls.called
    return {"model": name, "reached": reached, "results": results}


def report(records: list[dict[str, Any]]) -> bool:
    """Print the counts, and what did not match. Returns whether all is well."""
    reached = sum(record["reached"] for record in records)
    print(f"transformers {transformers.__version__}: {len(records)} models, of which {reached} reached headway")
    print(f"{'':20}" + "".join(f"{verdict:>13}" for verdict in VERDICTS))
    for case in CASES:
        counts = collections.Counter(x["results"][case][0] for x in records if case in x["results"])
        print(f"{case:20}" + "".join(f"{counts[verdict]:13}" for verdict in VERDICTS))
    for verdict in VERDICTS[1:]:
        names = [x["model"] for x in records if any(result[0] == verdict for result in x["results"].values())]
        if names:
            print(f"{verdict}: {', '.join(names)}")
    return not any(result[0].isupper() for x in records for result in x["results"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"], help="model types, or patterns such as 'gemma*'")
    parser.add_argument("--json", type=Path, help="append results to this file, and skip the models that it holds")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled cases, which take longest")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for each model")
    parser.add_argument("--max-parameters", type=int, default=30_000_000, help="a larger model is not built")
    args = parser.parse_args()
    names = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if any(fnmatch.fnmatch(name, x) for x in args.models)]
    if not names:
        parser.error(f"no causal model matches {' '.join(args.models)}")
    cases = tuple(case for case in CASES if not (args.no_compile and "compiled" in case))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    stored = map(json.loads, args.json.read_text().splitlines()) if args.json and args.json.exists() else ()
    version = transformers.__version__
    records = {x["model"]: x for x in stored if x["transformers"] == version and set(cases) <= set(x["results"])}
    for name in names:
        if name in records:
            continue
        records[name] = sweep_model(name, cases, args.timeout, args.max_parameters) | {"transformers": version}
        if args.json:
            with args.json.open("a") as file:
                print(json.dumps(records[name]), file=file)
        outcomes = collections.defaultdict(list)
        for case, (verdict, detail) in records[name]["results"].items():
            outcomes[f"{verdict} {detail}".strip()].append(case)
        lines = [x if len(outcomes) == 1 else f"{x} [{'; '.join(where)}]" for x, where in outcomes.items()]
        print(f"{name}:", " | ".join(lines), flush=True)
    raise SystemExit(not report([records[name] for name in names]))


if __name__ == "__main__":
    main()
