"""`headway bench` on shapes from flags and from files."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import headway as package
from headway.bench.dense import contenders, runner
from headway.bench.dense.own import workload_of
from headway.bench.dense.shape_file import read_shapes
from headway.bench.dense.workloads import Workload, all_workloads
from headway.bench.saved import Unreadable
from tests.commands import bench_on_the_cpu, headway, refusal
from tests.compiling import ROOT

CLEAN = "name,batch,heads,length,causal,scale,dtype\nfirst,2,4,4096,true,0.5,bf16\n#2,1,8,256,false,,fp16\n"
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace("0.5", "0,5").replace("4096", "4.096"),
    "other case": CLEAN.upper().replace("FIRST", "first").replace("FP16", "Float16"),
    "title": "Shapes; by batch, length\n\n" + CLEAN,
    "spaces and quotes": CLEAN.replace(",", ", ").replace("4096", '"4,096"').replace("256", "256.0"),
    "other names": CLEAN.replace("batch", "Batch Size").replace("length", "q_len"),
    "comments and trailing commas": CLEAN.replace("\n", ",\n# so, next\n"),
    "no last newline": CLEAN.rstrip(),
}


@pytest.fixture(autouse=True)
def on_the_cpu_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench_on_the_cpu(monkeypatch)


def read(content):
    Path("shapes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_shapes(Path("shapes.csv"))


def records():
    return [json.loads(line) for line in Path("out").read_text().splitlines()]


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(how):
    first = Workload("own", "first", 2, 4, 4, 4096, 4096, 64, "bf16", "causal", scale=0.5, layout="bshd")
    second = Workload("own", "#2", 1, 8, 8, 256, 256, 64, "fp16", "none", layout="bshd")
    assert read(SAVED[how]) == ([first, second], [])


@pytest.mark.parametrize(
    "header",
    [
        "batch_size,num_heads,num_kv_heads,seq_len,kv_len,head_dim,v_head_dim,is_causal",
        "Batch size,Number of heads,KV heads,Sequence length,Key length,Head size,Value size,Causal",
        "bsz,nheads,nheads_k,seqlen_q,seqlen_k,headdim,headdim_v,isCausal",
        "B,H,Hkv,Lq,Lkv,D,Dv,causal",
        "batch,num_attention_heads,num_key_value_heads,q_len,kv_seq_len,d_head,v_dim,causal",
    ],
)
def test_the_usual_headings_are_read(header):
    (shape,), warnings = read(f",{header},#layers\n0,2,8,4,100,100,32,16,yes,12\n")
    sizes = shape.batch, shape.heads, shape.kv_heads, shape.q_len, shape.kv_len, shape.head_dim, shape.v_dim
    assert (sizes, shape.mask, warnings) == ((2, 8, 4, 100, 100, 32, 16), "causal", [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_name_keeps_its_accents(encoding):
    assert read(CLEAN.replace("first", "größe café").encode(encoding))[0][0].name == "größe café"


def test_the_suites_own_file_reads_as_shapes():
    shapes, warnings = read_shapes(ROOT / "src/headway/bench/dense/workloads.csv")
    assert [vars(shape) | {"layout": "bhsd"} for shape in shapes] == [
        {field: getattr(w, field) for field in vars(shapes[0])} for w in all_workloads().values()
    ]
    assert not warnings


@pytest.mark.parametrize(
    ("content", "count", "words"),
    [
        (CLEAN + "third,1,8", 2, "line 4 is cut short"),
        (CLEAN + "third,1,8,16,no,,bf", 2, "line 4 seems cut short"),
        (CLEAN + "first,1,8,16,no,,bf16\n", 3, "first_line4"),
        ("length,notes\n8,the first try\n", 1, "not used: notes"),
    ],
)
def test_what_is_passed_over_is_reported(content, count, words):
    shapes, (warning,) = read(content)
    assert len(shapes) == count and words in warning


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no header"),
        ("length\n", "no shape"),
        ("length,q_len\n1,1\n", "two columns"),
        (CLEAN.replace("4096", "4k"), "line 2, column length: '4k'"),
        (CLEAN.replace("4096", "1.000"), "could be 1 or 1000"),
        (CLEAN.replace("4096", "4,096"), "line 2 has 8 cells"),
        (CLEAN.replace("true", "maybe"), "line 2, column causal"),
        (CLEAN.replace("fp16", "int8"), "line 3, column dtype"),
        (CLEAN.replace("causal", "casual"), "column casual is not known.*one of causal"),
        ("length,width,batch\n8,128,2\n", "column width is not known.*head_dim"),
        ("length,,batch\n8,128,2\n", "column number 2 is not known"),
        ("length,format\n8,half\n", "column format is not known.*one of dtype,"),
        ("length,masks\n8,sliding\n", "column masks is not known.*one of mask,"),
        ("length,sliding_window\n8,4\n", "column sliding_window is not known.*window"),
        (b"PK\x03\x04" + bytes(range(256)), "save a workbook as CSV"),
        ('length,causal,window\n9000,yes,"4,096"\n', "line 2, column window: .*digits alone"),
        ("length;window\n9000;4 096\n", "line 2, column window: .*digits alone"),
        ('length,causal,window\n9000,yes,"8,192"\n', "could be 8 or 8192 keys"),
        ('length,kv_lengths\n9000,"1,024"\n', "line 2, column kv_lengths: .*digits alone"),
        ('length,kv_lengths\n9000,"8,192; 1,500"\n', "line 2, column kv_lengths: .*digits alone"),
        ("# id,length\n1,8\n", "no header.*is a comment"),
        ("length,mask,causal\n8,none,yes\n", "contradicts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, words):
    with pytest.raises(Unreadable, match=words):
        read(content)


def test_every_flag_reaches_the_call_and_the_records(monkeypatch):
    calls, attention = [], package.attention

    def spy(q, k, v, **options):
        calls.append((q.shape, q.is_contiguous(), v.shape, v.stride(1), q.dtype, options))
        return attention(q, k, v, **options)

    monkeypatch.setattr(package, "attention", spy)
    sizes = "--heads 4 --kv-heads 2 --length 8 --kv-length 24 --kv-lengths 24,5 --head-dim 16"
    headway(f"bench {sizes} --scale 0.7 --dtype fp32 --v-transposed --peers sdpa --json out")
    *tensors, options = calls[0]
    assert tensors == [(2, 8, 4, 16), True, (2, 24, 2, 16), 1, torch.float32]
    assert (options["scale"], options["layout"], options["kv_lengths"].tolist()) == (0.7, "bshd", [24, 5])
    assert [(each["impl"], each["ok"]) for each in records()] == [("headway", True), ("sdpa", True)] * 2
    assert records()[0]["wl"].items() >= {"scale": 0.7, "v_transposed": True, "kv_lengths": [24, 5]}.items()


@pytest.mark.parametrize(
    ("flags", "window", "pairs"),
    [("--causal --window 2", [2, 0], 21), ("--window 1,2", [1, 2], 28), ("--window none,1", [None, 1], 43)],
)
def test_a_window_and_a_value_size_are_checked_timed_and_recorded(flags, window, pairs):
    headway(f"bench --length 8 --head-dim 16 --v-dim 8 --dtype fp32 {flags} --peers sdpa --json out")
    assert [(each["impl"], each["ok"]) for each in records()] == [("headway", True), ("sdpa", True)] * 2
    first = records()[0]
    assert (first["wl"]["v_dim"], first["wl"]["window"], first["flops"]) == (8, window, 2 * pairs * (16 + 8))


def test_a_file_gives_windows_and_value_sizes():
    shapes, _ = read('length,v_dim,window,causal\n64,32,"7,none",\n64,,7,yes\n64,64,,\n')
    assert [(shape.v_dim, shape.window) for shape in shapes] == [(32, (7, None)), (None, (7, 0)), (None, None)]


def test_lists_of_counts_are_not_taken_for_grouped_digits():
    rows = 'yes,"128,128",\nyes,"1023,0",\nno,"64,128",\nno,,"8,192"\nno,,"100, 200, 300"\nno,,1000 2000\n'
    shapes, _ = read("causal,window,kv_lengths,length\n" + rows.replace("\n", ",4096\n"))
    expected = [(128, 0), (1023, 0), (64, 128), (8, 192), (100, 200, 300), (1000, 2000)]
    assert [shape.window or shape.kv_lengths for shape in shapes] == expected


def test_an_interrupted_run_keeps_its_rows(monkeypatch):
    measure = runner.measure_row

    def interrupted(workload, *rest):
        if workload.name == "#2":
            raise KeyboardInterrupt
        return measure(workload, *rest)

    monkeypatch.setattr(runner, "measure_row", interrupted)
    read(CLEAN)
    assert "first_small" in headway("bench --shapes shapes.csv --peers sdpa --json out", status=130).stdout
    assert [(each["wl"]["name"], each["ok"]) for each in records()] == [("first_small", True)] * 4


def test_on_a_gpu_the_reference_is_never_timed_as_headway(monkeypatch):
    no_kernel_takes = torch.zeros(1, 8, 2, 64, dtype=torch.float64)
    monkeypatch.setattr(contenders, "plan_of", lambda inputs: package.explain(*[no_kernel_takes] * 3))
    inputs = SimpleNamespace(workload=workload_of(length=8), device=torch.device("cuda"))
    with pytest.raises(NotImplementedError, match="no kernel serves this shape"):
        contenders.HEADWAY.set_up(inputs)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--batch 2", "--length"),
        ("--length 8 --dtype int8", "--dtype"),
        ("--length 8 --layout sbhd", "--layout"),
        ("--length 8 --heads 4 --kv-heads 3", "--kv-heads"),
        ("--length 8 --kv-length 9 --causal", "--kv-length"),
        ("--length 8 --kv-lengths 4 --causal", "--kv-lengths"),
        ("--length 8 --kv-lengths 9", "--kv-lengths"),
        ("--length 8 --batch 2 --kv-lengths 4", "--kv-lengths"),
        ("--length 8 --scale nan", "--scale"),
        ("--length 8 --v-dim 0", "--v-dim"),
        ("--length 8 --window 3", "--window"),
        ("--length 8 --window -1,0", "--window"),
        ("--length 8 --window 1,2,3", "--window"),
        ("--length 8 --kv-length 9 --window 3,0", "--window"),
        ("--length 8 --kv-lengths 4 --window 3,0", "--window"),
        ("--length 8 --window 3,0 --framework jax", "--window"),
        ("--length 8 --v-dim 8 --framework jax", "--v-dim"),
        ("--length 8 --peers flashinfer", "--peers"),
        ("--length 2048 --causal --window 1,023", "--window: '1,023' seems"),
        ("--length 2048 --kv-lengths 1,024", "--kv-lengths: '1,024' seems"),
        ("--length 8 --peers cudnn --peers sdpa", "--peers: give it once"),
        ("--shapes a.csv --shapes b.csv", "--shapes: give it once"),
        ("--shapes absent.csv", "cannot read absent.csv"),
        ("--shapes absent.csv --causal", "--causal"),
    ],
)
def test_a_bad_argument_is_named_before_any_file_is_made(line, words):
    assert words in refusal(f"bench {line} --json out")
    assert not Path("out").exists()
