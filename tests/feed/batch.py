"""A batch job with its input and output files."""

import json

from perwatt.feed.job import Options
from perwatt.feed.rows import Defaults
from perwatt.feed.run import run_feed


def line(name):
    body = {"model": "scripted", "messages": [{"role": "user", "content": "a b"}], "max_tokens": 3, "user": str(name)}
    return json.dumps({"custom_id": str(name), "method": "POST", "url": "/v1/chat/completions", "body": body}) + "\n"


class Batch:
    def __init__(self, folder):
        self.requests, self.out, self.said, self.shown = folder / "in.jsonl", folder / "out.jsonl", [], []

    def write(self, names):
        self.requests.write_text("".join(map(line, names)))

    def run(self, *servers, defaults=None, gpus=("none",), retry_failed=False, **options):
        options = Options(tuple(server.url for server in servers), **{"processes": 1} | options)
        tell = {"say": self.said.append, "show": self.shown.append, "gpus": gpus, "retry_failed": retry_failed}
        return run_feed(self.requests, self.out, options, defaults or Defaults(), **tell)

    def rows(self):
        rows = [json.loads(text) for text in self.out.read_text().splitlines()]
        assert len({row["custom_id"] for row in rows}) == len({row["id"] for row in rows}) == len(rows)
        return {row["custom_id"]: row for row in rows}
