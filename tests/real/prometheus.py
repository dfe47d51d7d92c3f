"""A real Prometheus on loopback."""

import json
import subprocess
from contextlib import contextmanager

from perwatt.engines.address import free_port
from perwatt.net.http import address_of, ask
from tests.audit.fleets import save_open_metrics
from tests.real.installed import program
from tests.watch.running import eventually


def backfill(folder, series, start_s):
    text = save_open_metrics(folder / "series.txt", series, start_s)
    create = ["tsdb", "create-blocks-from", "openmetrics", "--quiet", "--max-block-duration=1000h"]
    subprocess.run([program("promtool", "prometheus"), *create, text, folder / "data"], check=True)
    text.unlink()


@contextmanager
def prometheus(folder, *flags, jobs=()):
    """Its URL. It serves what was backfilled into the folder, and scrapes the jobs each second."""
    (folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [*jobs]}))
    url = f"http://127.0.0.1:{free_port()}"
    command = [program("prometheus", "prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={url.removeprefix('http://')}", "--storage.tsdb.retention.time=90d"]
    with subprocess.Popen([*command, "--log.level=warn", *flags], cwd=folder) as server:
        try:
            eventually(lambda: ask(address_of(url), "/api/v1/labels"))
            yield url
        finally:
            server.terminate()
