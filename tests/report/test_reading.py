"""Result files, as they are written and as people save them."""

import itertools
import json
import re

import pytest
import torch

from headway.bench.dense.workloads import Workload
from headway.bench.saved import Unreadable
from headway.report.formats import read_results
from headway.report.measurements import Dense
from tests.report.samples import lines, probjax, record, result, write

RECORDS = (record(), record("peer", 2.0), record("broken", None))
RESULTS = (result("fast", 1.0, 3.0), result("half", 2.0), result("none"))
FILES = {"records": lines(*RECORDS), "probjax": probjax(*RESULTS), "one line": probjax(*RESULTS, indent=None)}
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: "[H100] Results, 3 May\n\n" + text,
    "semicolons": lambda text: re.sub(r"\}$(?=\n(\{|$))", "};", text, flags=re.MULTILINE),
    "upper case": lambda text: re.sub(r'"\w+":|"(ok|error|bfloat16)"', lambda word: word[0].upper(), text),
    "numbers in quotes": lambda text: re.sub(r": ([\d.]+)", r': "\1"', text),
    "no last newline": str.rstrip,
}


def test_kernels_benchmarks(tmp_path):
    (ours, _, broken), warnings = read_results(write(tmp_path, "a", FILES["records"]))
    assert (ours.shape, ours.pass_name, ours.ms) == (Dense(2, 8, 8, 1024, 1024, 64, "bf16", "none"), "fwd", 1.0)
    assert ours.tflops == 4 * 2 * 8 * 1024**2 * 64 / 1e9 and not warnings
    assert (broken.ms, broken.failure) == (None, "RuntimeError: out of luck")


def test_a_wrong_answer_has_no_time(tmp_path):
    (wrong,), _ = read_results(write(tmp_path, "a", lines(record(ok=False, corr={"ok": False}))))
    assert (wrong.ms, wrong.failure) == (None, "its result was wrong")


def test_probjax_keeps_the_forward_of_a_failed_row(tmp_path):
    found, warnings = read_results(write(tmp_path, "a", FILES["probjax"]))
    assert [each.ms for each in found] == [1.0, 3.0, 2.0, None, None, None] and not warnings
    assert [each.failure for each in found[2:4]] == [None, "ValueError: no backward"]


@pytest.mark.parametrize("mask", ["none", "causal"])
@pytest.mark.parametrize("pass_name", ["fwd", "fwd_bwd"])
def test_work_is_counted_as_the_benchmark_counts_it(mask, pass_name, tmp_path):
    workload = Workload("s", "w", 3, 8, 2, 100, 100, 32, "fp16", mask)
    text = lines(record(wl=workload.record(torch.device("cpu")), **{"pass": pass_name}))
    (found,), _ = read_results(write(tmp_path, "a", text))
    assert (found.flops, found.bytes) == (workload.flops(pass_name), workload.bytes(pass_name))


@pytest.mark.parametrize("kind", FILES)
def test_a_file_as_people_save_it_reads_as_the_clean_one(kind, tmp_path):
    clean = read_results(write(tmp_path, "a", FILES[kind]))
    for how, save in SAVED.items():
        assert read_results(write(tmp_path, "a", save(FILES[kind]))) == clean, how


def test_records_in_an_array_or_indented(tmp_path):
    clean = read_results(write(tmp_path, "a", FILES["records"]))
    for text in (json.dumps(RECORDS, indent=2), "".join(json.dumps(each, indent=2) for each in RECORDS)):
        assert read_results(write(tmp_path, "a", text)) == clean


@pytest.mark.parametrize("between", ["", "\n"])
def test_files_that_were_joined_are_all_read(between, tmp_path):
    texts = [text.rstrip() for text in (*FILES.values(), json.dumps(RECORDS), json.dumps(RECORDS, indent=2))]
    alone = {text: read_results(write(tmp_path, "a", text))[0] for text in texts}
    for first, second in itertools.product(texts, repeat=2):
        assert read_results(write(tmp_path, "a", first + between + second)) == (alone[first] + alone[second], [])


@pytest.mark.parametrize("text", [json.dumps(RECORDS) + " Killed", FILES["one line"][:-6]])
def test_what_is_passed_over_after_a_list_is_reported(text, tmp_path):
    found, (warning,) = read_results(write(tmp_path, "a", text + "\n" + lines(record("last"))))
    assert len(found) > 3 and found[-1].impl == "last" and "line 1 is not a record" in warning


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_anywhere_in_its_last_record_keeps_the_others(kind, tmp_path):
    text, kept = FILES[kind], 2 if kind == "records" else 4
    clean, _ = read_results(write(tmp_path, "a", text))
    start = text.rindex('{"run"' if kind == "records" else "{")
    for end in range(start + (kind == "records"), text.rindex("}", 0, None if kind == "records" else -3), 7):
        found, (warning,) = read_results(write(tmp_path, "a", text[:end]))
        assert found == clean[:kept]
        assert f"line {len(text[:end].rstrip().splitlines())} is cut short" in warning


def test_each_bad_line_is_reported_and_the_rest_is_read(tmp_path):
    bad = 'Traceback\n{"impl": \n' + lines({"hello": 1}, record(length="long"), record(format_version=99))
    found, warnings = read_results(write(tmp_path, "a", lines(record()) + bad + lines(record("peer"))))
    assert [each.impl for each in found] == ["headway", "peer"]
    assert [int(re.search(r"line (\d)", warning)[1]) for warning in warnings] == [2, 3, 4, 5, 6]
    assert "seq_len" in warnings[3] and "newer headway" in warnings[4]


@pytest.mark.parametrize("content", ["", "a,b\n1,2\n", b"\x89PNG\x00\xff", b"PK\x03\x04", "[" * 9999])
def test_a_file_with_no_record_is_named(content, tmp_path):
    with pytest.raises(Unreadable, match=r"odd\.bin"):
        read_results(write(tmp_path, "odd.bin", content))
