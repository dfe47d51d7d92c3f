import re
from pathlib import Path

import pytest

from perwatt.knobs.families import CLIENT, ENGINE, FAMILIES, by_class, needs_restart, restart_key, restart_part
from perwatt.records.errors import InputError

SOURCE = Path(__file__).parents[2] / "src" / "perwatt"
NAMES = "|".join(FAMILIES)
TAKES_A_NAME_APART = re.compile(
    rf"""["']({NAMES})\.["']"""  # a bare prefix
    rf"""|["'|(]({NAMES})\\\."""  # one in a pattern
    rf"""|(startswith|removeprefix)\(+f?["']({NAMES})["'.]"""
    rf"""|knobs?(\[\w+\])?\.(r?partition|r?split|startswith|endswith|removeprefix|removesuffix)\("""
)
OWN = ("knobs/families.py", "knobs/parse.py")


@pytest.mark.parametrize(
    "line",
    ['k.startswith("gpu.")', 'k.startswith(("env", "x"))', 'k[:7] == "engine."', r'r"layout\..*"', 'knob.split(".")'],
)
def test_a_prefix_test_is_recognised(line):
    assert TAKES_A_NAME_APART.search(line)


def test_only_the_table_takes_a_knobs_name_apart():
    found = [
        f"{name}:{number}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        if (name := path.relative_to(SOURCE).as_posix()) not in OWN
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if TAKES_A_NAME_APART.search(line)
    ]
    assert found == []


@pytest.mark.parametrize("ask", [needs_restart, ENGINE.owns, lambda knob: CLIENT.part({knob: 1})])
def test_an_unknown_family_is_an_error_whatever_is_asked_of_it(ask):
    with pytest.raises(InputError, match='Did you mean "engine"'):
        ask("engines.max-num-seqs")


def test_settings_share_a_start_when_they_differ_only_in_live_knobs():
    started = {"engine.max-num-seqs": 4, "env.A": 1, "layout.replicas": 2}
    live = {"gpu.clock": 900, "router.policy": "length", "client.a.priority": "high", "engine.seed": "default"}
    assert restart_part(started | live) == started
    assert restart_key(started | live) == restart_key(started) != restart_key(live) == restart_key({})


def test_a_class_may_be_named_like_a_knob():
    settings = {"client.priority.concurrency": 2, "client.a.b.priority": "low"}
    assert (by_class(settings, "priority"), by_class(settings, "concurrency")) == ({"a.b": "low"}, {"priority": 2})
