import pytest

from perwatt.knobs.parse import checked_knob, split_assignment
from perwatt.records.errors import InputError
from perwatt.router.config import KNOBS, check_knob


def checked(text):
    return checked_knob(*split_assignment(text, "--knob"), ["main"], "--knob:")


@pytest.mark.parametrize("knob", KNOBS)
def test_a_study_can_name_each_knob_that_the_router_has(knob):
    value = {"router.policy": "length", "router.window": "3ms"}.get(knob, 16)
    assert checked(f"{knob}={value}") == (knob, [value])
    check_knob(knob, [value])


@pytest.mark.parametrize("value", ["{1: 3}", "{true: 1}", "{a: {null: 1}}"])
def test_a_mapping_that_json_could_not_hold_is_refused(value):
    with pytest.raises(InputError, match="keys must be text"):
        checked(f"engine.speculative-config={value}")
