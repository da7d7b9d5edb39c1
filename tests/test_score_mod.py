"""The table of score functions, and what a new entry in it needs."""

import os
import shutil
import subprocess
import sys

from headway.blocks.score_mod import SCORE_MODS
from headway.call.arguments import ARGUMENTS
from tests.compiling import ROOT

KEYS = """
from headway.runtime.private_triton import source_of
from tests.dense.test_compile import launches

for dim, kind in (64, "main"), (192, "rare"):
    variant = next(launches("hopper", 90, [(dim, kind)]))[1].variant
    print(source_of(variant.kernel, variant.types, {(i,): x for i, x in variant.constants}, {}).hash())
"""


def copy_of_source(folder):
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    return folder / "src/headway"


def run_on(folder, *arguments, **variables):
    """Python's output, with the package in that folder."""
    paths = [str(folder / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run([sys.executable, "-B", *arguments], env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_every_option_that_changes_scores_has_a_function():
    rows = {name: row.positional for name, row in ARGUMENTS.items() if row.changes_scores}
    assert rows == {name: mod.positional for name, mod in SCORE_MODS.items()}


def test_an_edit_to_a_score_function_renames_just_the_binaries_that_call_it(tmp_path):
    file = copy_of_source(tmp_path) / "blocks/score_mod.py"
    plain, rare = run_on(tmp_path, "-c", KEYS, TRITON_INTERPRET="0").split()
    file.write_text(file.read_text().replace("1 - tanh * tanh", "2 - tanh * tanh"))
    after = run_on(tmp_path, "-c", KEYS, TRITON_INTERPRET="0").split()
    assert after[0] == plain and after[1] != rare


def test_a_new_option_for_dense_and_paged_calls_edits_four_files(tmp_path):
    copy_of_source(tmp_path)
    command = ["git", "apply", "--apply", "--numstat", ROOT / "docs/temperature.patch"]
    edited = subprocess.check_output(command, cwd=tmp_path, text=True).split()[2::3]
    files = "api.py", "blocks/score_mod.py", "call/arguments.py", "call/scores.py"
    assert edited == [f"src/headway/{file}" for file in files]
    run_on(tmp_path, "-m", "tests.temperature_calls")
