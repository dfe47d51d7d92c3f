"""`router.yaml`, and the `router.*` knobs that become one."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from msgspec import Meta, Struct
from msgspec.structs import replace

from perwatt.engines.known import ENGINES
from perwatt.host.secrets import redact
from perwatt.inputs.yaml_values import convert, plain_key, read_yaml
from perwatt.knobs.families import ROUTER
from perwatt.net.http import server_root
from perwatt.net.url import parse_url
from perwatt.pace.rule import SLOWEST_S
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.load import LatencyFigure, RequestClass, Streams, Tokens
from perwatt.records.settings import DEFAULT, Settings
from perwatt.records.study import EngineKind
from perwatt.records.units import SecondsOrNone, format_seconds

Policy = Literal["least-load", "round-robin", "length", "affinity", "gather"]

KNOBS = tuple(ROUTER.checks())
DEFAULT_WINDOW_S = 0.003
MAX_WINDOW_S = 10.0
MAX_BACKENDS = 1024


def _parse_priority(value: object, where: str) -> str | int:
    text = str(value).strip().lower()
    if text in ("high", "low"):
        return text
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise InputError(f'{where} must be high, low or a whole number, not "{value}".')
    return int(text)


class PriorityRule(Struct, frozen=True, kw_only=True):
    """Applies to a request that meets every condition given."""

    priority: Annotated[Literal["high", "low"] | int, Meta(extra={"parse": _parse_priority})]  # a number goes as it is
    below: Tokens | None = None
    above: Tokens | None = None
    tenant: str | None = None
    model: str | None = None


class TenantLimits(Struct, frozen=True, kw_only=True):
    window_s: float | None = None
    pace_s: float | None = None  # a token; 0 is full speed


class RouterConfig(Struct, frozen=True, kw_only=True):
    backends: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 9000
    policy: Policy | None = None
    window_s: float | None = None
    slo: dict[LatencyFigure, SecondsOrNone] = {}  # that `gather` keeps
    tenants: dict[str, TenantLimits] = {}
    max_in_flight: Streams | None = None  # a replica
    max_queue: Annotated[int, Meta(ge=0, le=1_000_000)] = 4096
    max_body_mb: Annotated[float, Meta(gt=0, le=1024)] = 32.0
    max_buffer_mb: Annotated[float, Meta(gt=0)] = 1024.0  # all request bodies together
    engine: EngineKind | None = None  # decides the sign of a priority; None asks the backends
    priority_below: Tokens | None = None
    priority_rules: tuple[PriorityRule, ...] = ()
    override_priority: bool = False
    override_pace: bool = False
    health_interval_s: float = 2.0
    idle_timeout_s: float = 120.0  # of a client that sends nothing, or reads nothing of its reply
    stall_timeout_s: float = 3600.0  # of a replica that sends nothing
    drain_s: float = 300.0

    @property
    def chosen_policy(self) -> Policy:
        return self.policy or ("length" if self.window_s else "least-load")

    @property
    def follows_prefixes(self) -> bool:
        return self.policy in ("affinity", "gather")

    @property
    def rules(self) -> tuple[PriorityRule, ...]:
        short = [PriorityRule(priority="high", below=self.priority_below)] if self.priority_below else []
        return (*self.priority_rules, *short)

    def window_for(self, tenant: str) -> float:
        """The longest that a request of this tenant is held to be batched with others."""
        if self.chosen_policy != "length":
            return 0.0
        window_s = DEFAULT_WINDOW_S if self.window_s is None else self.window_s
        own_s = self.tenants[tenant].window_s if tenant in self.tenants else None
        return window_s if own_s is None else min(window_s, own_s)


def load_config(path: Path | None, flags: dict[str, Any]) -> RouterConfig:
    """The file with the flags over it. `flags` holds the file's keys; None means not given."""
    config = convert(read_yaml(path) or {}, RouterConfig, str(path)) if path else RouterConfig()
    for key, value in flags.items():
        if value is not None:
            name = f"{key}_s" if key == "window" else key
            config = replace(config, **{name: getattr(convert({key: value}, RouterConfig, "perwatt route"), name)})
    if not config.backends:
        raise InputError("The router needs a backend: give --backend URL, or list `backends` in router.yaml.")
    if config.window_s and config.chosen_policy != "length":
        raise InputError(f"A window applies only to the policy length, not to {config.policy}. Drop one of the two.")
    if flags.get("slo") and config.chosen_policy != "gather":
        raise InputError(
            f"--slo applies only to the policy gather, not to {config.chosen_policy}. Add --policy gather."
        )
    return _checked(config, str(path or "perwatt route"))


def _checked(config: RouterConfig, where: str) -> RouterConfig:
    backends = tuple(map(backend_url, config.backends))
    if len(backends) > MAX_BACKENDS:
        raise InputError(f"{where}: {len(backends):,} backends is above the limit of {MAX_BACKENDS:,}.")
    if twice := [url for url in backends if backends.count(url) > 1]:
        raise InputError(f"{where}: the backend {twice[0]} is given twice.")
    if (config.window_s or 0) > MAX_WINDOW_S:
        raise InputError(f"{where}: the window is above the limit of {MAX_WINDOW_S:g}s. A few ms is usual.")
    if min(config.health_interval_s, config.idle_timeout_s, config.stall_timeout_s) < 0.01:
        raise InputError(f"{where}: health_interval, idle_timeout and stall_timeout must each be at least 10ms.")
    if 0 in config.slo.values():
        raise InputError(f"{where}: a latency limit must be above 0.")
    if any((limits.pace_s or 0) > SLOWEST_S for limits in config.tenants.values()):
        raise InputError(f"{where}: a pace is at most {format_seconds(SLOWEST_S)} a token. 25ms is 40 tokens a second.")
    if config.max_buffer_mb < config.max_body_mb:
        raise InputError(f"{where}: max_buffer_mb must be at least max_body_mb.")
    if config.rules and config.engine and not ENGINES[config.engine].priorities:
        raise InputError(f"{where}: {config.engine} has no request priority. Try the policy length instead.")
    return replace(config, backends=backends)


def backend_url(text: str) -> str:
    """The server's root, from a URL with or without its scheme and `/v1`."""
    text = text.strip()
    url = parsed.parts if (parsed := parse_url(text)) else None
    if not url or url.query or url.fragment or not text.isascii() or any(c <= " " or c == "," for c in text):
        raise InputError(f'"{redact(text)}" is not a server\'s URL. Write one at a time, like http://127.0.0.1:8000.')
    if url.username is not None:
        raise InputError(f"The URL of {url.hostname} holds a user name. Send an API key instead.")
    return f"{url.scheme}://{url.netloc.lower()}{server_root(url.path)}"


def check_knob(knob: str, values: Sequence[Any]) -> None:
    """Raise InputError for a `router.*` knob, or a value of one, that does not exist."""
    if knob not in KNOBS:
        raise InputError(f'There is no knob "{knob}". {did_you_mean(knob, KNOBS)}')
    for value in values:
        if value != DEFAULT:
            config_for({knob: value})


def router_settings(settings: Settings, classes: Iterable[RequestClass]) -> Settings:
    """The `router.*` knobs and, for `gather`, the tightest limit that any class has on each figure."""
    chosen = ROUTER.part(settings)
    limits = sorted(
        ((limit_s, figure) for request_class in classes for figure, limit_s in request_class.limits.items()),
        reverse=True,
    )
    slo = {figure: f"{limit_s * 1000:.10g}ms" for limit_s, figure in limits}
    return chosen | {ROUTER.knob("slo"): slo} if slo and chosen.get(ROUTER.knob("policy")) == "gather" else chosen


def config_for(settings: Settings) -> RouterConfig:
    """What the `router.*` knobs among these settings mean. Under another policy than `length`, a window is idle."""
    return _checked(convert(ROUTER.values(settings), RouterConfig, "router"), "router")


def router_yaml(settings: Settings, backends: Sequence[str], host: str, port: int, engine: str | None = None) -> str:
    """A file that `perwatt route` runs as it is."""
    policy = config_for(settings).chosen_policy
    knobs = {plain_key(name): value for name, value in ROUTER.values(settings).items()} | {"policy": policy}
    if policy != "length":
        knobs.pop("window", None)
    if engine and "priority_below" in knobs:
        knobs["engine"] = engine
    body = yaml.safe_dump({"backends": list(backends), "host": host, "port": port} | knobs, sort_keys=False)
    return f"# Run with: perwatt route router.yaml\n{body}"
