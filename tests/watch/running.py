"""`perwatt watch` as a process."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client.parser import text_string_to_metric_families


class Watch:
    def __init__(self, process, url):
        self.process, self.url = process, url

    def text(self):
        with urllib.request.urlopen(self.url, timeout=20) as reply:
            return reply.read().decode()

    def figures(self):
        """By name, summed over labels."""
        found = {}
        for sample in (s for family in text_string_to_metric_families(self.text()) for s in family.samples):
            name = sample.name.removeprefix("perwatt_")
            found[name] = found.get(name, 0) + sample.value
        return found

    def until(self, holds):
        return eventually(lambda: figures if holds(figures := self.figures()) else None)


def eventually(look, patience_s=90):
    deadline = time.monotonic() + patience_s
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@contextmanager
def watching(*flags, period="0.1s", window="0.5s"):
    command = [sys.executable, "-m", "perwatt", "watch", *flags, "--port", "0", "--json"]
    with TemporaryDirectory() as folder, Path(folder, "out").open("w") as out, Path(out.name).open() as lines:
        process = subprocess.Popen([*command, "--period", period, "--window", window], stdout=out)
        try:
            yield Watch(process, json.loads(eventually(lambda: lines.readline() or process.poll() is not None))["url"])
        finally:
            process.terminate()
            process.wait()
