"""`headway report`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from headway.bench.depth.workloads import ROWS as DEPTH_ROWS
from headway.bench.latent.workloads import PAGE_SIZES, TOKEN_BYTES
from headway.bench.latent.workloads import ROWS as LATENT_ROWS
from headway.report.formats import read_results
from tests.commands import bench_on_the_cpu, headway, refusal
from tests.report.samples import lines, probjax, record, result, write


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(flags="", status=0, **files):
    """What it prints, with single spaces."""
    paths = [write(Path(), name, text) for name, text in files.items() if name != "old"]
    write(Path(), "old", files.get("old", ""))
    return re.sub(" +", " ", headway(f"report {flags}", *paths, status=status).stdout)


def test_ratios_means_and_failures():
    text = lines(
        *(record(), record("near", 2.0), record("far", 3.0), record("broken", None)),
        *(record(impl, ms, name="long", length=2048) for impl, ms in (("headway", 4.0), ("near", 2.0))),
        *(record(impl, ms, name="huge", length=4096) for impl, ms in (("headway", None), ("near", 9.0))),
    )
    shown = report(a=text)
    assert "short headway 1.0000 4.29 near 2.0000 2.00x broken" in shown
    assert "huge headway failed - near 9.0000 -" in shown and "headway (huge): RuntimeError: out of luck" in shown
    assert "geometric mean 2 of 3 rows 1.00x" in shown and "far" not in shown
    assert "far 3.0000 1.43 3.00x" in report("--all", a=text)
    assert "short far 3.0000 1.43 headway 1.0000 0.33x" in report("--subject FAR", a=text)
    assert "short" not in report("--only 'h*' --only long", a=text)


def test_a_ratio_across_runs_or_cards_says_so():
    others = {"b": lines(record("later", 2.0, run="two")), "c": probjax(result("jax", 4.0, 9.0))}
    within, across = report(a=lines(record()), **others).split("Across runs")
    assert not re.search(r"\dx", within)
    assert "later 2.0000 2.00x another run: two" in across
    assert "jax 4.0000 4.00x another card: monday at n1 on Card B" in across


def test_probjax_joins_on_sizes_and_keeps_its_runs_apart():
    text = probjax(
        result("a", 2.0, 6.0, masked=True),
        result("b", 3.0, 6.0, masked=True, shape="renamed"),
        result("cheat", 1.0, 1.0, masked=True, note="unmasked (no mask support)"),
        *(result(impl, ms, 6.0, masked=True, label="tuesday") for impl, ms in (("a", 0.5), ("b", 0.6))),
        result("b", 0.1, 0.2, Lkv=64),
    )
    shown = report(a=text)
    assert "lengths) a 2.0000 - b 3.0000 1.50x" in shown and "a 0.5000 b 0.6000 1.20x" in shown
    assert "square (B2 H8 1024x64 D64) b 0.1000" in shown and "unmasked" in shown and "Across" not in shown


def test_the_benchmark_chooses_the_peer_of_latent_and_depth_rows():
    def latent(impl, ms, layout, form):
        return record(impl, ms, wl=LATENT_ROWS["mla_4x1k"].record() | {"layout": layout, "format": form})

    step = {"wl": DEPTH_ROWS["depth_training"].record(), "pass": "step"}
    shown = report(
        a=lines(
            *(latent("headway", 1.0, layout, form) for layout, form in (("page 1", "fp8"), ("packed", "bf16"))),
            *(latent("peer", ms, layout, "bf16") for layout, ms in (("page 1", 3.0), ("page 64", 2.0))),
            latent("small", 1.5, "page 1", "fp8") | {"fastest_peer": True},
            latent("headway", 1.0, "page 64", "fp8"),
            *(record(impl, ms, **step, fastest_peer=impl == "eager") for impl, ms in (("plain", 0.5), ("eager", 4.0))),
            record(**step, fastest_peer=False),
        )
    )
    assert "mla_4x1k, page 1, fp8 headway 1.0000 small 1.5000 1.50x" in shown
    assert "mla_4x1k, page 64, fp8 headway 1.0000 peer (page 64, bf16) 2.0000 2.00x" in shown
    assert "mla_4x1k, packed, bf16 headway 1.0000 peer (page 64, bf16) 2.0000 2.00x" in shown
    assert "depth_training headway 1.0000 eager 4.0000 4.00x" in shown


def latent_rows(*peers):
    """Ours takes 1 ms on every cache."""
    ours = [("headway", 1.0, layout, form) for layout in PAGE_SIZES for form in TOKEN_BYTES]
    wl = LATENT_ROWS["mla_4x1k"].record()
    return lines(*(record(impl, ms, wl=wl | {"layout": x, "format": y}) for impl, ms, x, y in (*ours, *peers)))


def latent_ratios(shown):
    return {(x, y): float(z) for x, y, z in re.findall(r"mla_4x1k, (.*?), (.*) headway .* ([\d.]+)x", shown)}


def test_every_latent_cache_faces_the_peers_that_it_does_in_the_benchmark():
    on_64 = ("wide", 3.0, "page 64", "bf16"), ("narrow", 2.0, "page 64", "fp8")
    expected = {(x, y): 3.0 if y == "bf16" else 2.0 for x in ("page 64", "packed") for y in TOKEN_BYTES}
    assert latent_ratios(report(a=latent_rows(*on_64))) == expected
    text = latent_rows(*on_64, ("wide", 5.0, "page 1", "bf16"))
    expected |= {("page 1", form): 5.0 for form in TOKEN_BYTES}
    assert latent_ratios(report(a=text)) == expected
    for pattern, count in (("*packed*", 4), ("*mxfp4", 3)):
        chosen = latent_ratios(report(f"--only {pattern}", a=text))
        assert len(chosen) == count and chosen.items() <= expected.items()


@pytest.mark.parametrize(
    ("impl", "more"),
    [
        *((impl, {}) for impl in ("headway-plain", "headway-bf16", "headway-built-in", "headway a_plan", "cudnn-mean")),
        ("plain", {"wl": DEPTH_ROWS["depth_training"].record()}),
    ],
)
def test_what_is_timed_only_for_reference_is_no_ones_peer(impl, more):
    times = {"headway": 2.0, impl: 1.0, "cudnn": 4.0}
    text = lines(*(record(name, ms, fastest_peer=name == "cudnn", **more) for name, ms in times.items()))
    assert re.search(r"cudnn 4.0000 .*headway 2.0000 0.50x", report("--subject cudnn", a=text))
    other = lines(record("other", 8.0, run="two", **more))
    within, across = report("--subject other", a=text, b=other).split("Across runs")
    assert re.search(r"headway 2.0000 .*cudnn 4.0000 2.00x", within)
    assert "other in two 8.0000 headway 2.0000 0.25x" in across


def test_cudnn_at_the_mean_length_counts_where_cudnn_has_no_time():
    times = {"headway": 4.0, "cudnn": None, "cudnn-mean": 2.0, "flash2": 1.0}
    text = lines(*(record(name, ms, fastest_peer=name == "flash2") for name, ms in times.items()))
    assert "cudnn-mean 2.0000 2.00x" in report("--subject flash2", a=text)


def test_it_reads_what_the_benchmark_writes(monkeypatch):
    bench_on_the_cpu(monkeypatch)
    headway("bench host depth_5x1 --length 16 --json out")
    found, warnings = read_results(Path("out"))
    assert {each.family for each in found if each.ms} == {"host", "depth", "attention"} and not warnings
    shown = re.sub(" +", " ", headway("report out --baseline out").stdout)
    assert len(re.findall(r" headway [\d.]+ .*(?:sdpa|eager) [\d.]+ [\d.]+x", shown)) == 6


@pytest.mark.parametrize(
    ("old", "new", "flags", "slowed"),
    [
        (record(), record(ms=1.2, run="two"), "", True),
        (record(), record(ms=None, run="two"), "", True),
        (record(), record(ms=1.04), "", False),
        (record(), record(ms=1.04), "--tolerance 1", True),
        (record(spread=0.3), record(ms=1.2), "", False),
        (record(ms=0.005), record(ms=0.0058), "", False),
        (record(), record(ms=0.5), "", False),
        (record(ms=None), record(), "", False),
    ],
)
def test_the_baseline(old, new, flags, slowed):
    shown = report(f"--baseline old {flags}", int(slowed), old=lines(old), a=lines(new))
    assert ("Slower than the baseline" in shown) == slowed and f"{int(slowed)} of 1 measurements" in shown


def test_the_baseline_of_the_same_seed_counts_and_another_seed_is_told():
    def seeded(seed, ms, run):
        return record(ms=ms, run=run, wl=record()["wl"] | {"seed": seed})

    same, other, new = seeded(0, 2.0, "x"), seeded(7, 1.0, "y"), lines(seeded(0, 2.0, "z"))
    assert "another seed" not in report("--baseline old", 0, old=lines(same, other), a=new)
    assert "another seed, so drawn lengths and masks differ: 7" in report("--baseline old", 1, old=lines(other), a=new)


def test_the_baseline_tells_of_another_card_and_of_rows_that_are_gone():
    old = lines(record(gpu="Card Z"), record("peer", gpu="Card Z"), record(name="long", length=2048, gpu="Card Z"))
    files = {"old": old, "a": lines(record(), record("peer", 2.0))}
    shown = report("--baseline old", 1, **files)
    assert "short fwd peer 1.0000 2.0000 2.00x another card" in shown and "not now: headway on long" in shown
    assert "from another card: Card Z" in report("--baseline old --subject headway", 0, **files)


@pytest.mark.parametrize(
    ("new", "flags"),
    [
        ([record("peer"), record("peer", name="long", length=2048)], ""),
        ([record("peer"), record(name="other", length=64)], ""),
        ([record("peer"), record(ms=None, err={"type": "Unavailable", "msg": "no card"})], ""),
        ([record(), record("peer", name="long", length=2048)], ""),
        ([record(), record("peer", name="long", length=2048)], "--subject headway"),
    ],
)
def test_it_is_a_failure_if_we_are_missing_from_every_row_or_from_one_that_ran(new, flags):
    old = [record(impl, **row) for impl in ("headway", "peer") for row in ({}, {"name": "long", "length": 2048})]
    shown = report(f"--baseline old {flags}", 1, old=lines(*old), a=lines(*new))
    assert "Missing beside the baseline" in shown and "headway cannot be compared on" in shown


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_the_charts():
    pytest.importorskip("matplotlib")
    name = "<b>$x^2$ &\x00 \u6f22"
    files = {
        "a": lines(record(name=name), record("_peer", 1.5, name=name), record(ms=None, name="long", length=2048)),
        "b": lines(record("other", 3.0, gpu="Card B", run="two")),
    }
    report("--svg all.svg --roof 800,3", **files)
    shown = texts("all.svg")
    for words in ("1.50\xd7", "failed", "Throughput against length", "Roofline", name.replace("\x00", "\ufffd")):
        assert words in shown
    assert shown.count("_peer") == 3
    assert shown.index("3.00\xd7") > shown.index("1.50\xd7") and any("(another card)" in text for text in shown)
    assert any("800 TFLOP/s and 3 TB/s" in text for text in shown)
    report("--svg one.svg --chart speedup", **files)
    assert "1.50\xd7" in texts("one.svg") and "Roofline" not in texts("one.svg")
    assert "nothing to draw" in refusal("report b --svg none.svg --chart speedup")


def test_runs_share_a_chart_only_if_their_rows_differ():
    pytest.importorskip("matplotlib")
    first = lines(record(), record("peer", 2.0))
    for length, expected in ((2048, ["each within one of 2 runs"]), (1024, ["in run one", "in run two"])):
        row = {"run": "two", "length": length, "name": "short" if length == 1024 else "long"}
        report(f"--svg {length}.svg --chart speedup", a=first + lines(record(**row), record("peer", 3.0, **row)))
        assert re.findall(r"Card A, (.*?)\.", " ".join(texts(f"{length}.svg"))) == expected


def test_where_leads_differ_each_bar_names_its_own():
    pytest.importorskip("matplotlib")
    report("--svg a.svg --chart speedup", a=probjax(result("a", 1.0, 4.0), result("b", 2.0, 3.0)))
    assert {"a / b", "b / a"} <= set(texts("a.svg"))


def test_the_roof_comes_from_the_floors():
    pytest.importorskip("matplotlib")
    from headway.report.rates import measured_roof

    text = lines(record(flops=8e11, bytes=1e6, floor_ms=1.0), record(flops=1e6, bytes=6e9, floor_ms=2.0))
    assert measured_roof(read_results(write(Path(), "a", text))[0]) == (800, 3)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent", "cannot read absent"),
        (".", "cannot read"),
        ("a --html a", "exists"),
        ("a --svg x --chart pie", "--chart"),
        ("a --chart speedup", "needs --svg"),
        ("a --svg x --roof 800", "--roof"),
        ("a --svg x --roof 8,3 --chart speedup", "--roof"),
        ("a --tolerance 3", "needs --baseline"),
        ("a --baseline b", "in common"),
        ("a --baseline b --baseline a", "--baseline: give it once"),
        ("a --only nothing", "--only"),
        ("a --subject nobody", "There are: headway"),
    ],
)
def test_a_bad_argument_is_named(line, words, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    files = {"a": lines(record()), "b": lines(record(length=8))}
    for name, text in files.items():
        write(Path(), name, text)
    assert words in refusal(f"report {line}")
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_without_matplotlib_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "[plot]" in refusal("report a --svg x")
