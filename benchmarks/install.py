"""perwatt as a stranger gets it: from a built wheel and from a git URL, outside the checkout.

python -m benchmarks.install
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
DEMO = "tune --json --simulate h200 --no-gpu-control --trace ../day.csv"
ENV = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def run(*words: object, cwd: Path) -> tuple[str, float]:
    began = time.monotonic()
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=ENV, capture_output=True, text=True, check=True)
    return done.stdout, time.monotonic() - began


def try_install(source: str, folder: Path) -> None:
    folder.mkdir()
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "-q", source, cwd=folder)
    megabytes = sum(path.lstat().st_size for path in (folder / "venv").rglob("*")) / 1e6
    output, demo_s = run(
        "venv/bin/perwatt", *DEMO.split(), "--from", ROOT / "examples/compose.yaml", "--out", "out", cwd=folder
    )
    result = json.loads(output)
    help_s = statistics.median(run("venv/bin/perwatt", "--help", cwd=folder)[1] for _ in range(5))
    run(sys.executable, "-I", "-S", "out/recipe/perwatt_pace.py", cwd=folder)  # It needs only Python to load.
    run("venv/bin/perwatt", "pace", "25ms", "--dry-run", "--", "vllm", "serve", "MODEL", cwd=folder)
    report = "with" if (folder / "out" / "report.html").exists() else "WITHOUT"
    print(
        f"{folder.name}: {megabytes:.0f} MB, --help {help_s:.2f} s, "
        f"the simulated demo {result['verdict']} with {result['best']['settings']} in {demo_s:.1f} s, {report} a report"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ENV["XDG_DATA_HOME"] = name
        (scratch / "day.csv").write_text(run(sys.executable, ROOT / "examples/make_day.py", cwd=scratch)[0])
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=scratch)
        try_install(str(next(scratch.glob("*.whl"))), scratch / "wheel")
        try_install(f"git+{ROOT.as_uri()}", scratch / "git")


if __name__ == "__main__":
    main()
