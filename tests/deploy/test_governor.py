import pytest

from perwatt.deploy.read.find import definition_at, split_name
from perwatt.deploy.text.yaml_file import yaml_file
from perwatt.deploy.write.governor import governed_file
from perwatt.records.errors import InputError
from tests.deploy import files
from tests.deploy.diffs import patch

pytestmark = pytest.mark.slow
SLO = ["--slo", "tpot_p95=50ms,e2e_p95=none"]


def governed(folder, text, flags):
    """The patched file, and its engine's variables."""
    given = files.saved(folder, text)
    patch(path := split_name(given)[0], governed_file(given, flags)[0])
    return path, definition_at(given).command.variables


def after(words, flag):
    return words[words.index(flag) + 1]


def test_a_compose_service_shares_the_control_file_and_the_gpus_with_its_engine(tmp_path):
    path, variables = governed(tmp_path, files.COMPOSE_LIST, [*SLO, "--gpu-control"])
    services = yaml_file(path.read_text()).get((0, "services"))
    engine, governor = services["llm"], services["llm-govern"]
    assert (after(governor["command"], "--url"), after(governor["command"], "--slo")) == ("http://llm:8000", SLO[1])
    assert after(governor["command"], "--control") == variables["PERWATT_PACE_CONTROL"]
    assert f"{governor['volumes'][0]}:ro" in engine["volumes"]
    assert (governor["deploy"], governor["cap_add"], variables["PERWATT_PACE_MS"]) == (
        engine["deploy"],
        ["SYS_ADMIN"],
        "0",
    )
    assert (tmp_path / "perwatt_pace.py").exists()
    with pytest.raises(InputError, match="already"):
        governed_file(f"{path}:llm", [])


@pytest.mark.parametrize("flags", [[], ["--gpu-control"]])
def test_a_sidecar_is_privileged_only_to_set_clocks(tmp_path, flags):
    path, variables = governed(tmp_path, files.POD, flags)
    pod = yaml_file(path.read_text()).get((0, "spec"))
    sidecar = pod["containers"][-1]
    assert after(sidecar["args"], "--control") == variables["PERWATT_PACE_CONTROL"]
    assert ("privileged" in sidecar["securityContext"], "hostPID" in pod) == (bool(flags), bool(flags))
    assert {mount["name"] for mount in sidecar["volumeMounts"]} < {volume["name"] for volume in pod["volumes"]}


def test_a_unit_keeps_the_servers_own_pace_and_puts_clocks_back_when_it_is_killed(tmp_path):
    paced = files.UNIT.replace("ExecStart=", "Environment=PERWATT_PACE_MS=12.5\nExecStart=")
    _, variables = governed(tmp_path, paced, ["--holdout", "20%", "--gpu-control"])
    unit = (tmp_path / "chat-govern.service").read_text()
    assert variables["PERWATT_PACE_MS"] == "12.5"
    assert all(part in unit for part in (variables["PERWATT_PACE_CONTROL"], "20%%", "ExecStopPost=", "Restart=always"))


@pytest.mark.parametrize("paces_all", [False, True])
def test_a_units_steps_reload_systemd_and_say_whether_agents_are_paced(tmp_path, paces_all):
    text = files.UNIT.replace("ExecStart=", "Environment=PERWATT_PACE_UNSTREAMED=1\n" * paces_all + "ExecStart=")
    steps = " ".join(governed_file(files.saved(tmp_path, text), SLO)[1])
    assert steps.index("daemon-reload") < steps.index("restart chat.service")
    assert ("offers tools" in steps) != paces_all


def test_the_command_prints_a_diff_with_no_secret_of_the_file(tmp_path, perwatt):
    text = files.COMPOSE_LIST.replace("HF_TOKEN=${HF_TOKEN}", "DB_PASSWORD=plum-tree-42")
    done = perwatt("govern", "--from", files.saved(tmp_path, text), *SLO)
    assert (done.returncode, done.stdout[:6]) == (0, "--- a/")
    assert "plum-tree" not in done.stdout + done.stderr


@pytest.mark.parametrize("text", [files.HELM, files.UNIT_DOCKER])
def test_a_format_that_cannot_hold_it_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="can't add a governor"):
        governed_file(files.saved(tmp_path, text), [])
