"""Each expected value is from SGLang's source, 0.5.16 to 1.0.1."""

import math
import shlex
import sys

import pytest
from msgspec.structs import replace

from perwatt.engines.command import parse_command
from perwatt.engines.layout import replica_commands
from perwatt.engines.setting_rules import gpus_needed, invalid
from perwatt.feed import replica as feed_replica
from perwatt.host.secrets import Redactor
from perwatt.records.errors import Crashed, InputError
from perwatt.records.gpu import Gpu
from perwatt.records.rig_facts import RigFacts
from perwatt.rigs.guards import baseline_warning
from perwatt.rigs.service import Service
from tests.feed.batch import Batch
from tests.router.harness import router
from tests.standins.server import scripted
from tests.waiting import wait_until

GPUS = [Gpu(uuid=f"GPU-{i}", name="H100", host="here", index=i) for i in range(8)]


def command_of(text):
    return parse_command(shlex.split(text))


def facts_of(flags="", version=None):
    command = command_of(f"sglang serve M {flags}")
    return RigFacts(engine="sglang", version=version, command=command.line, flags=command.flags, gpus=GPUS)


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [("--tp 4 --dp 2", 8), ("--tp 4 --dp 4 --enable-dp-attention", 4), ("--tp 4 --attn-dp-size 4 --dp 2", 8)],
)
def test_attention_ranks_lie_inside_the_tensor_parallel_group(flags, gpus):
    assert gpus_needed({}, facts_of(flags)) == gpus
    first, _ = replica_commands(command_of(f"sglang serve M {flags}"), {"layout.replicas": 2}, GPUS)
    assert len(first.env["CUDA_VISIBLE_DEVICES"].split(",")) == gpus


@pytest.mark.parametrize("count", [2, 3])
def test_replicas_on_one_gpu_get_equal_memory_from_shares_of_what_is_free(count):
    command, free = command_of("sglang serve M --mem-fraction-static 0.84"), 1.0
    for replica in replica_commands(command, {"layout.replicas": count}, GPUS[:1]):
        taken = free * float(replica.flags["mem-fraction-static"])
        assert taken == pytest.approx(0.84 / count, abs=0.002)
        free -= taken


@pytest.mark.parametrize(
    ("policy", "version", "refused"),
    [
        ("lpm", "0.5.23", True),
        ("lpm", None, True),
        ("lpm", "1.0.1", False),
        ("random", "1.0.1", True),
        ("lof", "0.5.3", False),
    ],
)
def test_priority_goes_only_with_some_schedule_policies(policy, version, refused):
    settings = {"engine.enable-priority-scheduling": True, "engine.schedule-policy": policy}
    assert bool(invalid(settings, facts_of(version=version))) == refused


@pytest.mark.parametrize("flag", ["cuda-graph-max-bs", "enable-dp-attention"])
def test_a_removed_flag_costs_no_start(flag):
    assert "was removed" in invalid({f"engine.{flag}": 8}, facts_of(version="1.0.1"))
    assert invalid({f"engine.{flag}": 8}, facts_of(version="0.5.16")) is None


def test_a_bare_command_is_refused_where_our_flags_would_turn_off_its_cookbook():
    def in_image(tag, rest=""):
        return command_of(f"docker run lmsysorg/sglang:{tag} sglang serve M {rest}")

    with pytest.raises(InputError, match="sglang serve M --dry-run"):
        baseline_warning(in_image("v1.0.1"))
    assert "Cookbook" in baseline_warning(in_image("latest"))
    assert baseline_warning(in_image("v0.5.23")) is baseline_warning(in_image("v1.0.1", "--tp 2")) is None


def test_the_router_asks_only_once_for_the_health_that_makes_a_token():
    with scripted(owned_by="sglang") as server, router(server, health_interval_s=0.02):
        wait_until(lambda: sum(seen.path == "/ready" for seen in server.others) >= 3)
    assert sum(seen.path == "/health" for seen in server.others) == 1


def test_feed_asks_only_once_too(tmp_path, monkeypatch):
    monkeypatch.setattr(feed_replica, "CHECK_UP_S", 0.01)
    (batch := Batch(tmp_path)).write(["a"])
    with scripted(owned_by="sglang", token_s=0.3) as server:
        batch.run(server)
    paths = [seen.path for seen in server.others]
    assert (paths.count("/health"), "/ready" in paths) == (1, True)


@pytest.mark.slow
def test_a_removed_flag_is_blamed_on_the_engine_that_removed_it(tmp_path):
    script = "import sys; sys.exit('sglang: error: unrecognized arguments: --cuda-graph-max-bs')"
    (tmp_path / "serve.py").write_text(script)
    command = parse_command([sys.executable, "--cuda-graph-max-bs", "8"], "sglang")
    service = Service("engine", 1, tmp_path / "engine.log", Redactor())
    service.start_engine(replace(command, program=(sys.executable, str(tmp_path / "serve.py"))))
    with pytest.raises(Crashed, match=r"SGLang 0\.5\.20"):
        service.wait(lambda: "not ready", timeout_s=30, silence_s=30, deadline_s=math.inf)
