"""Show, with no GPU, that a change leaves every plan, launch and kernel as it was.

    ./run python tools/same_code compare REVISION_OR_FOLDER [--only PATTERN] [--compile CARDS]
    ./run python tools/same_code record FILE [--only PATTERN] [--compile CARDS]

Each checkout is recorded by its own copy of this tool, so names inside the package may change between them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path} {key}")
    elif old != new:
        yield f"{path.strip()}: {str(old)[:300]} -> {str(new)[:300]}"


def recorded(checkout: Path, flags: list[str]) -> Any:
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, str(checkout / "tools/same_code"), "record", file.name, *flags]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout / "src")}, check=True)
        return json.load(file)


def compare(other: str, flags: list[str]) -> int:
    """`other` is a record, a checkout or a revision of this one."""
    if Path(other).is_file():
        old = json.loads(Path(other).read_text())
    elif Path(other).is_dir():
        old = recorded(Path(other).resolve(), flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "archive", other, "src", "tools"], cwd=ROOT)
            subprocess.run(["tar", "-xC", folder], input=archive, check=True)
            old = recorded(Path(folder), flags)
    new = recorded(ROOT, flags)
    if "--only" in flags:
        old = {name: old.get(name) for name in new}
    found = list(differences(old, new))
    kernels = {launch["sass"] for case in new.values() for launch in case.values() if "sass" in launch}
    print(*found, f"{len(new)} cases and {len(kernels)} kernels: {len(found)} differences", sep="\n")
    return int(bool(found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("target", help="the file to write; or the revision, checkout or record to compare with")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--compile", default="H100,A100", help="the cards whose kernels are compiled, with commas")
    given = parser.parse_args()
    if given.command == "compare":
        return compare(given.target, ["--compile", given.compile, *["--only", given.only] * bool(given.only)])
    from recorder import record  # only now, since it imports PyTorch

    Path(given.target).write_text(json.dumps(record(given.only, given.compile.split(",")), indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
