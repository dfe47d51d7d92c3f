"""`perwatt govern` as a process."""

import subprocess
import sys
from contextlib import contextmanager

from tests.waiting import wait_until
from tests.watch.running import Watch

SLO = ("--slo", "ttft_p95=2s,tpot_p95=50ms,e2e_p95=none")


@contextmanager
def governing(folder, *flags):
    """Its results go to `folder/out`, its JSON to `folder/stdout`, and all else that it says to `folder/log`."""
    command = [sys.executable, "-m", "perwatt", "govern", *map(str, flags), "--port", "0", "--json"]
    with (folder / "log").open("w") as log, (folder / "stdout").open("w") as out:
        process = subprocess.Popen([*command, "--out", folder / "out"], stdout=out, stderr=log, start_new_session=True)
    try:
        wait_until(lambda: "/metrics" in (folder / "log").read_text() or process.poll() is not None)
        said = (folder / "log").read_text()
        assert "Serving" in said, said
        yield Watch(process, said.partition("Serving ")[2].split()[0])
    finally:
        process.kill()
        process.wait()
