"""`headway trace`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import headway, refusal
from tests.compiling import ROOT

CLASSIC = "trace --batch 4 --heads 8 --length 1024 --head-dim 512 --causal --scale 0.5 --layout bhsd --json"


def classic(*more):
    return json.loads(headway(CLASSIC, *more).stdout)


def program(trace, head=0, **owns):
    ((axis, bounds),) = owns.items()
    (found,) = (p for p in trace["programs"] if (p["batch"], p["head"], p[axis]) == (0, head, bounds))
    return found


def check_forward(trace):
    assert trace["grid"] == [512] and [p["id"] for p in trace["programs"]] == list(range(512))
    assert program(trace, rows=[0, 64])["tiles"] == [
        {"q": [0, 64], "k": [0, 32], "masked": True},
        {"q": [0, 64], "k": [32, 64], "masked": True},
    ]
    visits = [(tile["k"][0], tile["masked"]) for tile in program(trace, rows=[64, 128])["tiles"]]
    assert visits == [(0, False), (32, False), (64, True), (96, True)]
    assert program(trace, 1, rows=[0, 64])["offsets"] == dict.fromkeys(("q", "k", "v", "out"), 524288) | {"lse": 1024}


def test_the_classic_walk_through_in_an_ordinary_process():
    """With no interpreter, where the kernels are ones that Triton would compile, and are so afterwards."""
    script = (
        "import sys, triton; from headway.cli import app; from headway.blocks import tiles\n"
        "before = dict(vars(tiles)), dict(vars(triton.language)), dict(vars(triton.language.tensor))\n"
        "app(sys.argv[1:], standalone_mode=False)\n"
        "after = vars(tiles), vars(triton.language), vars(triton.language.tensor)\n"
        "assert all(a.keys() == b.keys() and all(a[n] is b[n] for n in a) for a, b in zip(before, after))\n"
        "assert isinstance(tiles.locate, triton.JITFunction) and 'matplotlib' not in sys.modules\n"
    )
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script, *CLASSIC.split(), "--tile", "64x32"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_forward(json.loads(done.stdout))


def test_its_e5m2_form_with_v_transposed():
    trace = classic("--tile", "64x32", "--dtype", "e5m2", "--v-transposed")
    check_forward(trace)
    offsets = program(trace, 1, rows=[0, 64])["tile_offsets"]
    assert offsets == {"k": [524288, 524288 + 32 * 512], "v": [524288, 524288 + 32]}
    assert trace["totals"]["bytes"] == 4 * 32 * 1024 + 512 * (3 * 32 * 1024 + 2 * 8704 * 32)


def test_its_backward():
    for tile in ("128", "128x128"):
        delta = classic("--pass", "delta", "--tile", tile)
        assert delta["grid"] == [256] and program(delta, 1, rows=[128, 256])["offsets"]["out"] == 524288 + 128 * 512
    dkdv = program(classic("--pass", "dkdv", "--tile", "32x128"), keys=[128, 256])["tiles"]
    assert [(tile["q"][0], tile["masked"]) for tile in dkdv] == [(row, row < 256) for row in range(128, 1024, 32)]
    dq = program(classic("--pass", "dq", "--tile", "128x32"), rows=[256, 384])["tiles"]
    assert [(tile["k"][0], tile["masked"]) for tile in dq] == [(key, key >= 256) for key in range(0, 384, 32)]


def test_the_terminal_has_the_map_and_the_totals():
    text = headway("trace --length 16 --head-dim 16 --causal --tile 4x4 --program 1").stdout
    assert " 0 /...\n 4 #/..\n 8 ##/.\n12 ###/\n" in text
    assert "6 full, 4 masked, 6 skipped" in text and f"{1 - 136 / 160:.1%} is wasted" in text
    assert "3  rows 8:12, keys 8:12, masked; at k 128, v 128" in text


@pytest.mark.parametrize(
    ("pass_name", "words"),
    [("forward", ["maximum", "rescale", "sum", "LSE", "out: error"]), ("dq", ["| P", "delta", "| dS", "dq: error"])],
)
def test_values(pass_name, words):
    line = f"trace --length 8 --head-dim 16 --causal --tile 4x4 --program 0 --values --pass {pass_name}"
    text = headway(line).stdout
    assert all(word in text for word in ["5 | ##..", *words])
    values = json.loads(headway(line, "--json").stdout)["values"]
    assert values["steps"][1]["mask"][1] == [True, True, False, False] and 0 < max(values["errors"].values()) < 0.05


@pytest.mark.parametrize(
    "line", ["--batch 64 --heads 32 --length 1000000", "mla --batch 4096 --length 500000", "depth --length 10000000"]
)
def test_a_trace_too_large_to_list(line):
    result = headway(f"trace {line} --json")
    trace = json.loads(result.stdout)
    assert trace["programs"] == [] and trace["totals"]["full"] > 10**7
    assert "--program" in trace["omitted"] and "--program" in result.stderr


@pytest.mark.parametrize(("ids", "told"), [("0,1", False), ("0,7", True)])
def test_a_picture_tells_of_the_programs_that_it_leaves_out(ids, told, tmp_path):
    output = headway(
        f"trace --length 256 --kv-lengths 256,100 --tile 64x64 --program {ids} --svg", tmp_path / "a"
    ).output
    assert ("leaves out 1 on other maps" in output) == told


def test_the_flags_of_the_other_operators():
    def traced(line):
        return json.loads(headway(f"trace {line} --json").stdout)

    sizes = [traced(f"mla --length 4096 --dtype {form}")["totals"]["bytes"] for form in ("bf16", "fp8", "mxfp4")]
    assert sizes == sorted(set(sizes), reverse=True)
    alone, among = (traced(f"mla --kv-lengths {lengths} --batch-invariant") for lengths in ("3000", "3000,9000"))
    assert [p["tiles"] for p in alone["programs"]] == [p["tiles"] for p in among["programs"]][: alone["grid"][0]]
    parts = traced("mla --length 3000 --batch-invariant --pass merge --program 14")["programs"][0]["tiles"]  # of run 1
    assert [part["k"][0] for part in parts] == [p["tiles"][0]["k"][0] for p in alone["programs"] if p["tiles"]]
    depth = traced("depth --batch 2 --length 3 --sources 5 --dim 1024")
    assert sum((t["q"][1] - t["q"][0]) * (t["k"][1] - t["k"][0]) for p in depth["programs"] for t in p["tiles"]) == 30


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "--length"),
        ("mha --length 8", "OPERATOR"),
        ("--length 0", "--length"),
        ("--length 8 --heads 4 --kv-heads 3", "--kv-heads"),
        ("--length 8 --batch 2 --kv-lengths 3", "--kv-lengths"),
        ("--length 8 --kv-lengths 9", "--kv-lengths"),
        ("--length 8 --window 3", "--window"),
        ("--length 8 --dtype int8", "--dtype"),
        ("--length 8 --layout sbhd", "--layout"),
        ("--length 8 --tile 4by4", "--tile"),
        ("--length 8 --tile 4", "tile must give queries and keys"),
        ("--length 8 --tile 4x4 --backend hopper", "only its own tiles"),
        ("--length 8 --head-dim 513", "head size of 1 to 512"),
        ("--length 8 --head-dim 512 --dtype fp32 --card rtx3090", "Give --tile"),
        ("--length 8 --pass merge", "forward, delta, dkdv, dq"),
        ("--length 8 --card v100", "card must be"),
        ("--length 8 --sources 3", "--sources"),
        ("mla --length 8 --causal", "--causal"),
        ("depth --length 8 --pass logits", "no logits pass"),
        ("--length 8 --program 1", "no program 1"),
        ("--length 8 --program 3-1", "--program"),
        ("--length 128 --program 0 --program 1", "--program: give it once"),
        ("--length 2048 --window 1,023", "--window: '1,023' seems"),
        ("mla --kv-lengths 4,096", "--kv-lengths: '4,096' seems"),
        ("--length 8 --values", "one --program"),
        ("--length 100000 --program 0 --values", "small inputs"),
        ("mla --length 8 --program 0 --values", "attention only"),
        ("--length 8 --html kept", "exists"),
        ("--length 8 --svg no/folder", "cannot create"),
        ("--length 8 --svg same --html ./same", "too"),
    ],
)
def test_a_bad_argument_is_named(line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kept").write_text("precious")
    assert words in refusal(f"trace {line}")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "precious")]


def test_the_manual_shows_what_the_trace_gives(tmp_path, monkeypatch):
    """To renew a picture, remove it and run the command under it."""
    monkeypatch.chdir(tmp_path)
    Path("docs/pictures").mkdir(parents=True)
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("how-it-works.md", "trace.md"))
    for line in re.findall(r"^headway (trace .*?)(?: +#.*)?$", pages, re.MULTILINE):
        headway(line)
    made = {path.name: path.read_text() for path in Path("docs/pictures").iterdir()}
    assert set(made) == set(re.findall(r"\(pictures/(.*?)\)", pages))
    for name, picture in made.items():
        assert picture == (ROOT / "docs/pictures" / name).read_text(), name
    for line, shown in re.findall(r"^\$ headway (.*?)\n(.*?)```", pages, re.MULTILINE | re.DOTALL):
        printed = headway(line).stdout
        assert all(piece.strip("\n") in printed for piece in shown.split("...\n"))
    for block in re.findall(r"```python\n(.*?)```", pages, re.DOTALL):
        exec(block, {})
