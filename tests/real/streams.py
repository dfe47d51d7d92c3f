"""Short loads for the tests of pacing on real engines."""

from perwatt.analysis.summary import summarize
from perwatt.client.driver import run_load
from perwatt.records.load import Load, RequestClass


def one_request(tokens, **fields):
    return RequestClass(concurrency=1, requests=1, prompt_tokens=16, output_tokens=tokens, fields=fields)


def measure(server, **classes):
    return summarize(run_load(server, Load(classes=classes, warmup_s=0, duration_s=None))).classes
