import pytest

from headway.bench import registry

DENSE, HOST = "headway.bench.dense", "headway.bench.dense.host"


def test_the_registry_agrees_with_its_modules():
    names = registry.suite_names()
    for module, suites in registry.BENCHMARKS.items():
        benchmark = registry.load(module)
        rows = [row for members in benchmark.suites().values() for row in members]
        assert set(benchmark.suites()) == set(suites)
        assert set(benchmark.DEFAULT_ROWS) <= set(rows)
        names += rows
    assert len(names) == len(set(names))


def test_suites_rows_and_patterns_select_each_row_once_in_order():
    selection = registry.select(["flux_4608", "host", "causal_d64_*", "flux"])
    assert selection[DENSE][:4] == ["flux_4608", "causal_d64_t2048", "causal_d64_t8192", "flux_4224"]
    assert len(selection[DENSE]) == 8
    assert list(selection) == [DENSE, HOST]


def test_a_suite_imports_only_its_own_module(monkeypatch):
    monkeypatch.setitem(registry.BENCHMARKS, "headway.bench.absent", ("absent",))
    assert len(registry.select(["self", "flux", "causal"])[DENSE]) == 24


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(registry.SelectionError, match=r"'casual'.*Did you mean 'causal'"):
        registry.select(["casual"])


def test_peers_must_belong_to_the_selected_rows():
    assert registry.select_peers("cudnn, flash2,cudnn", [DENSE]) == ["cudnn", "flash2"]
    with pytest.raises(registry.SelectionError, match="'cudnn' is not a peer"):
        registry.select_peers("cudnn", [HOST])
