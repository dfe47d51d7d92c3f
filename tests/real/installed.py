"""The installed engines and tools, and how to start one."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from perwatt.engines.command import parse_command
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.fleet import Fleet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = Path(os.environ.get("PERWATT_ENGINES", "~/.cache/perwatt-engines")).expanduser()


def program(name, folder):
    found = shutil.which(name, path=f"{ENGINES / folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is neither under {ENGINES} nor on PATH: see CONTRIBUTING.md"
    return found


@contextmanager
def running(command, logs):
    """The URL of an engine that serves, on a free port."""
    fleet = Fleet(Study(engine=Target(start_timeout_s=600), workload={"main": RequestClass()}), logs)
    try:
        fleet.start_engines([parse_command(command)], None, {})
        yield fleet.front.url
    finally:
        fleet.stop()
