import os

import pytest

from perwatt.engines.log import EngineLog, cause_in
from perwatt.host.secrets import Redactor
from perwatt.records.secret import Secret

WORKER = "(Worker pid=7) ERROR 01-02 03:04:05 [executor.py:10] "


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["usage: vllm", "vllm: error: unrecognized arguments: --x 0"], "unrecognized arguments: --x 0"),
        (
            [
                "(API pid=1) pydantic.ValidationError: 1 error",
                "(API pid=1)   Value error, a is below b. [type=value_error]",
            ],
            "a is below b.",
        ),
        (
            [
                "WARNING 01-02 [x.py:1] ImportError: an optional module",
                f"{WORKER}    raise TypeError(",
                f"{WORKER}TypeError: a bad kernel",
                f"{WORKER}RuntimeError: a worker failed",
            ],
            "TypeError: a bad kernel",
        ),
        (['error while handling argument "-b": stoi', "usage:"], 'error while handling argument "-b": stoi'),
        (["0.00.1 I srv: no error yet", "0.00.2 E srv: failed to load model"], "srv: failed to load model"),
        (
            ["docker: Cannot connect to the Docker daemon. Is it running?", "", "Run 'docker run --help' for more"],
            "Cannot connect to the Docker daemon. Is it running?",
        ),
        (["Loading weights", ""], 'its last line was "Loading weights"'),
        ([], None),
    ],
)
def test_the_root_cause_is_picked_from_a_log(lines, cause):
    assert cause_in(lines) == cause


def test_a_secret_that_arrives_in_two_reads_is_not_written(tmp_path):
    redactor = Redactor([Secret("KEY", "correct-horse")])
    log, (reading, writing) = EngineLog(tmp_path / "engine.log", redactor), os.pipe()
    earlier = log.last_output_s
    log.follow(os.fdopen(reading, "rb"))
    os.write(writing, b"key is correct-")
    while log.last_output_s == earlier:
        pass
    os.write(writing, b"horse\n{'api_key': ['k1']}")
    os.close(writing)
    log.wait_for_end(30)
    assert log.path.read_text() == "key is <redacted>\n{'api_key': ['<redacted>']}\n"
