import pytest

from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.router.config import check_knob, load_config, router_settings, router_yaml

ONE = {"backends": ["http://a:1"]}


def test_a_window_alone_implies_length_and_the_default_is_least_load_on_loopback():
    assert load_config(None, ONE | {"window": "5ms"}).window_for("anyone") == 0.005
    plain = load_config(None, ONE)
    assert (plain.chosen_policy, plain.window_for(""), plain.host) == ("least-load", 0, "127.0.0.1")


def test_flags_outrank_the_file_and_a_tenants_window_only_clamps(tmp_path):
    file = tmp_path / "router.yaml"
    file.write_text("Backends: A:1/v1/\nport: 1\nwindow: 3ms\ntenants: {live: {window: 1ms}, slow: {window: 1s}}")
    config = load_config(file, {"port": "2", "policy": None})
    assert (config.backends, config.port) == (("http://a:1",), 2)
    assert [config.window_for(tenant) for tenant in ("live", "slow")] == [0.001, 0.003]


def test_a_rules_priority_is_a_word_or_a_number():
    config = load_config(None, ONE | {"priority_rules": [{"priority": "High"}, {"priority": -3}]})
    assert [rule.priority for rule in config.rules] == ["high", -3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "needs a backend"),
        ({"backends": ["ftp://a"]}, "not a server's URL"),
        ({"backends": ["http://a:99999"]}, "not a server's URL"),
        ({"backends": ["http://a:1,http://b:1"]}, "not a server's URL"),
        ({"backends": ["http://me:secret@a"]}, "holds a user name"),
        ({"backends": ["a:1", "http://a:1/v1"]}, "given twice"),
        (ONE | {"policy": "lenght"}, 'Did you mean "length"'),
        (ONE | {"window": "3"}, "needs a unit"),
        (ONE | {"window": "3m"}, "above the limit"),
        (ONE | {"window": "3ms", "policy": "round-robin"}, "only to the policy length"),
        (ONE | {"priority_rules": [{"priority": "urgent"}]}, "must be high, low or a whole number"),
        (ONE | {"max_in_flight": "0"}, "at least 1"),
        (ONE | {"priority_below": "9", "engine": "llama.cpp"}, "no request priority"),
    ],
)
def test_bad_settings_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        load_config(None, flags)


@pytest.mark.parametrize(
    ("settings", "policy", "window_s"),
    [
        ({"engine.max-num-seqs": 8}, "least-load", 0),
        ({"router.window": "5ms", "router.policy": "default"}, "length", 0.005),
        ({"router.window": "5ms", "router.policy": "round-robin", "router.max-in-flight": 4}, "round-robin", 0),
        ({"router.window": 0, "router.policy": "length", "router.priority-below": 99}, "length", 0),
    ],
)
def test_the_recipes_file_reads_back_as_the_knobs_meant(tmp_path, settings, policy, window_s):
    (file := tmp_path / "router.yaml").write_text(router_yaml(settings, ["http://a:1"], "::", 8000, "vllm"))
    config = load_config(file, {})
    assert (config.chosen_policy, config.window_for(""), config.host) == (policy, window_s, "::")


@pytest.mark.parametrize(("knob", "value"), [("router.host", "a"), ("router.policy", "x"), ("router.window", 3)])
def test_a_bad_knob_is_refused(knob, value):
    with pytest.raises(InputError):
        check_knob(knob, ["default", value])


def test_gather_takes_the_tightest_of_a_studys_limits_into_its_file(tmp_path):
    classes = [
        RequestClass(slo={"ttft_p95": 2.0, "e2e_p95": None}),
        RequestClass(slo={"ttft_p95": 0.5, "tpot_p99": 0.03}),
    ]
    assert router_settings({"router.policy": "affinity"}, classes) == {"router.policy": "affinity"}
    text = router_yaml(router_settings({"router.policy": "gather"}, classes), ["http://a:1"], "::", 8000)
    (file := tmp_path / "router.yaml").write_text(text)
    assert load_config(file, {}).slo == {"ttft_p95": 0.5, "tpot_p99": 0.03}


def test_a_pasted_no_break_space_is_named(tmp_path):
    (file := tmp_path / "router.yaml").write_text("backends: [a:1]\npolicy:\xa0gather\nport: 1\n")
    with pytest.raises(InputError, match="no-break space"):
        load_config(file, {})
