"""`headway check` passes what is right, and names and repeats what is not."""

import importlib
import os
import re
import time

import pytest
import torch

import headway
from headway.check import jobs
from headway.check.jobs import Job, Outcome
from tests import commands

SMALL = "--workers 0 --longest 24"


def test_every_operator_passes_on_the_reference():
    output = commands.headway(f"check --backend reference --variants 18 --problems 36 {SMALL}").output
    assert "Passed: 36 of 36." in output and f"torch {torch.__version__}" in output
    assert all(re.search(rf"^ *{name} +reference ", output, re.MULTILINE) for name in jobs.OPERATORS)


def test_every_operator_passes_on_the_portable_kernels():
    assert "Passed: 8 of 8." in commands.headway(f"check --backend triton --variants 8 --problems 8 {SMALL}").output


@pytest.mark.parametrize(
    ("flags", "remark"),
    [
        ("--backend reference --operator merge,append --problems 2", None),
        ("--backend reference --operator merge,append --problems 1", "append on reference. It takes 2 variants"),
        ("--backend hopper --operator dense,depth", "depth, for which hopper has no kernel."),
        ("", None),
    ],
)
def test_it_names_what_it_did_not_check(flags, remark, monkeypatch):
    command = importlib.import_module("headway.cli.check")
    monkeypatch.setattr(command, "refusal", lambda name, device: name == "hopper" and name not in flags)
    monkeypatch.setattr(jobs, "check_job", lambda job, setting, send: send(Outcome(0, done=True)))
    output = commands.headway(f"check {flags} {SMALL}").output
    assert f"Not checked: {remark}" in output if remark else "Not checked" not in output


def scaled(out, lse):
    return out * 1.1, lse


def with_a_stray_write(out, lse):
    torch.empty(4, device=out.device).as_strided((5,), (1,)).zero_()
    return out, lse


@pytest.mark.parametrize(("fault", "words"), [(scaled, "is off by"), (with_a_stray_write, "around new buffers: 4")])
def test_a_failure_prints_the_command_that_repeats_it(monkeypatch, fault, words):
    decode = headway.mla_decode
    with monkeypatch.context() as patch:
        patch.setattr(headway, "mla_decode", lambda *args, **options: fault(*decode(*args, **options)))
        first = commands.headway(f"check --backend reference --operator latent --problems 1 --seed 7 {SMALL}", status=1)
        command = re.findall(r"headway (check .*)", first.output)[-1] + " --workers 0"
        reason, facts = re.search(r"(.*)\n( +on .*)", first.output).groups()
        again = commands.headway(command, status=1).output
    assert words in reason and reason in again and facts in again
    assert "Passed: 1 of 1." in commands.headway(command).output


def test_a_token_that_is_not_appended_and_a_part_that_is_not_merged_are_found(monkeypatch):
    append, merge = headway.append_kv, headway.merge_attention
    monkeypatch.setattr(
        headway, "append_kv", lambda *x, **options: append(*x[:4], x[4].where(x[4] % 2 > 0, -1), **options)
    )
    monkeypatch.setattr(headway, "merge_attention", lambda outs, lses, **options: merge(outs[1:], lses[1:], **options))
    output = commands.headway(
        f"check --backend reference --operator append,merge --variants 2 --problems 6 {SMALL}", status=1
    ).output
    assert re.search(r"k_cache: \d+ wrong", output) and "out is off by" in output


def test_a_nan_in_any_call_fails_the_problem():
    good, bad = ({"out": jobs.Verdict(error, 1.0)} for error in (0.5, torch.nan))
    assert jobs.together([good, good])["out"].ok
    assert not jobs.together([good, bad])["out"].ok and not jobs.together([bad, good])["out"].ok


def misbehave(job, send):
    send(Outcome(0, "begun"))
    if job.operator == "crash":
        os._exit(3)
    if job.operator == "hang":
        time.sleep(600)
    send(Outcome(0, "begun", done=True))


def test_a_crash_or_a_hang_fails_only_its_own_job():
    ended = jobs.run_jobs(misbehave, [Job(name, "", 0, range(1)) for name in ("fine", "crash", "hang")], 2, 5)
    kinds = {job.operator: outcome.failure and outcome.failure.kind for job, (outcome,) in ended}
    assert kinds == {"fine": None, "crash": "Crash", "hang": "Timeout"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--operator dense,linear", "--operator: 'linear' is not one of"),
        ("--backend cudnn", "--backend: 'cudnn' is not one of"),
        ("--backend hopper --operator depth", "--backend: hopper"),
        ("--only dense.3", "--only: 'dense.3' is not a problem's name"),
        ("--only dense.reference.0.0 --variants 2", "--variants: --only names each problem whole"),
        ("--operator dense --operator paged", "--operator: give it once"),
        ("--backend triton --backend reference", "--backend: give it once"),
        ("--variants 5 --problems 4", "--problems: 5 variants need"),
    ],
)
def test_a_bad_argument_is_named(line, words):
    assert words in commands.refusal(f"check {line}")
