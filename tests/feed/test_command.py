import json
import random
import subprocess
import sys

from tests.router.harness import until
from tests.standins.server import scripted

ROWS = 3000


def test_killed_at_random_moments_each_id_ends_with_exactly_one_row(tmp_path):
    requests, out, rng = tmp_path / "in.jsonl", tmp_path / "out.jsonl", random.Random(0)
    requests.write_text("".join(f'{{"id": {n}, "prompt": "row {n}"}}\n' for n in range(ROWS)))
    with scripted(slots=16, ttft_s=0.002) as server:
        command = [sys.executable, "-m", "perwatt", "feed", requests, "--url", server.url, "--out", out, "--json"]
        command += ["--gpus", "none"]
        for _ in range(3):
            goal = len(server.requests) + rng.randint(1, 600)
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
                try:
                    until(lambda: len(server.requests) >= goal or job.poll() is not None)  # noqa: B023
                finally:
                    job.kill()
            # A kill lands inside a write too seldom to wait for.
            out.write_bytes(out.read_bytes()[: -rng.randint(1, 200)])
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert sorted(int(row["custom_id"]) for row in rows if not row["error"]) == list(range(ROWS))
    assert result["requests"]["already_done"] + result["requests"]["ok"] == result["rows_ok"] == len(rows)
    assert result["requests"]["already_done"] > 0
