import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.pace.options import NO_CONTROL, Control, read_control

GOOD = b'{"tpot_ms": 25, "expires": 1900000000}'


@pytest.mark.parametrize(
    ("content", "control"),
    [
        (GOOD, Control(0.025, 1.9e9)),
        (b"\xef\xbb\xbf" + GOOD + b"\r\n", Control(0.025, 1.9e9)),
        (GOOD.decode().encode("utf-16"), Control(0.025, 1.9e9)),
        (b'{"tpot_ms": 0, "expires": 5.5, "by": "a script"}', Control(0, 5.5)),
        (b'{"tpot_ms": 1e9, "expires": 5}', Control(1.0, 5)),
        *((GOOD[:length], NO_CONTROL) for length in (0, 1, 14, len(GOOD) - 1)),
        (GOOD + b" " * 5000, NO_CONTROL),
        (b"[" * 4000, NO_CONTROL),
        (b"\xff\x00\xfe", NO_CONTROL),
        (b'{"tpot_ms": 25}', NO_CONTROL),
        (b'{"tpot_ms": "25", "expires": 5}', NO_CONTROL),
        (b'{"tpot_ms": -1, "expires": 5}', NO_CONTROL),
        (b'{"tpot_ms": 25, "expires": Infinity}', NO_CONTROL),
        (b'{"tpot_ms": 25, "expires": 1' + b"0" * 400 + b"}", NO_CONTROL),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_control_file_gives_its_pace_or_none(tmp_path, content, control):
    (tmp_path / "pace.json").write_bytes(content)
    assert read_control(str(tmp_path / "pace.json")) == control


def test_what_is_not_a_plain_file_is_no_control_and_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / "missing", tmp_path / "pipe", tmp_path, "/dev/zero"]
    assert [read_control(str(path)) for path in paths] == [NO_CONTROL] * 4


VALUES = st.recursive(st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=3)


@given(VALUES | st.fixed_dictionaries({"tpot_ms": VALUES, "expires": VALUES}))
def test_any_json_gives_a_pace_within_bounds(tmp_path, document):
    (tmp_path / "pace.json").write_text(json.dumps(document))
    assert 0 <= read_control(str(tmp_path / "pace.json")).period_s <= 1
