"""GPUs on other hosts, through dcgm-exporter."""

import re
import time
from collections import defaultdict
from urllib.parse import quote

from perwatt.gpu.dcgm_series import READING_OF, is_reading
from perwatt.gpu.nvml import event_names
from perwatt.net.http import Unreachable, address_of, call
from perwatt.net.prometheus import pattern_of, series_in
from perwatt.net.url import parse_url
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.gpu import Gpu, GpuSample

TIMEOUT_S = 2.0
DEFAULT_PORT = 9400
FIRST_SCRAPES = 8  # A Service that balances over two nodes shows both in all but one case of 128.

_WANTED = pattern_of(READING_OF)


def parse_dcgm(text: str, host: str, t_s: float = 0.0) -> list[tuple[Gpu, GpuSample]]:
    """Each GPU of one scrape. MIG slices and pods repeat their GPU's figures, so they count once."""
    gpus: dict[str, dict[str, str]] = {}
    readings: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for series, labels, value in series_in(text, _WANTED):
        if (uuid := labels.get("UUID") or labels.get("uuid")) and is_reading(value):
            gpus.setdefault(uuid, labels)
            reading, factor = READING_OF[series]
            readings[uuid].setdefault(reading, round(value * factor, 9))
    return [(_gpu(uuid, labels, readings[uuid], host), _sample(readings[uuid], t_s)) for uuid, labels in gpus.items()]


def _gpu(uuid: str, labels: dict[str, str], values: dict[str, float], host: str) -> Gpu:
    memory = values.get("memory_bytes")
    if memory is None and "memory_used_bytes" in values and "memory_free_bytes" in values:
        memory = values["memory_used_bytes"] + values["memory_free_bytes"]
    return Gpu(
        uuid=uuid,
        name=labels.get("modelName", "unknown"),
        host=labels.get("Hostname") or labels.get("hostname") or host,
        index=int(labels["gpu"]) if re.fullmatch(r"[0-9]{1,4}", labels.get("gpu", "")) else None,
        memory_bytes=None if memory is None else int(memory),
        power_limit_w=values.get("power_limit_w") or None,
    )


def _sample(values: dict[str, float], t_s: float) -> GpuSample:
    used, bits = values.get("memory_used_bytes"), values.get("event_bits")
    totals_s = {event: values[f"{event}_s"] for event in ("sw_power_cap", "sw_thermal") if f"{event}_s" in values}
    return GpuSample(
        t_s=t_s,
        power_w=values.get("power_w") or None,
        energy_j=values.get("energy_j"),
        sm_clock_mhz=values.get("sm_clock_mhz"),
        temperature_c=values.get("temperature_c"),
        utilization_pct=values.get("utilization_pct"),
        memory_utilization_pct=values.get("memory_utilization_pct"),
        memory_used_bytes=None if used is None else int(used),
        events=None if bits is None else event_names(int(bits)),
        event_totals_s=totals_s or None,
    )


class Exporter:
    """One dcgm-exporter. Narrow `gpus` to sample only some of them."""

    period_s = 0.25  # its readings carry no time, so this is how closely we know when one was taken
    lags = True

    def __init__(self, url: str) -> None:
        try:
            if (parsed := parse_url(url)) is None:
                raise ValueError("it is not an http address")
            parts = parsed.parts
            port = "" if "://" in url or parts.port else f":{DEFAULT_PORT}"
            self._address = address_of(parts._replace(netloc=parts.netloc + port, path="").geturl())
            self._host, self._path = parsed.host, quote(parts.path.rstrip("/"), safe="/%:@") or "/metrics"
            scrapes = [[gpu for gpu, _ in parse_dcgm(self._scrape(), self._host)] for _ in range(FIRST_SCRAPES)]
        except (ValueError, PerwattError) as error:
            raise InputError(
                f"--dcgm {url}: can't read it: {str(error).rstrip('.')}. "
                f"Give the exporter's address, such as http://HOST:{DEFAULT_PORT}/metrics."
            ) from None
        self.gpus = max(scrapes, key=len)
        if not self.gpus:
            raise InputError(f"--dcgm {url}: it answers, but with no DCGM_FI_DEV_ series. Is it a dcgm-exporter?")
        uuids = {gpu.uuid for gpu in self.gpus}
        if any(gpus and uuids.isdisjoint(gpu.uuid for gpu in gpus) for gpus in scrapes):
            raise InputError(
                f"--dcgm {url}: its answers name different GPUs, as a Service does that balances over nodes. "
                "Give the address of the exporter's pod on each node that serves the model."
            )

    def read(self, origin: float) -> dict[str, GpuSample]:
        t_s, wanted = time.monotonic() - origin, {gpu.uuid for gpu in self.gpus}
        try:
            text = self._scrape()
        except Unreachable:
            return {}
        return {gpu.uuid: sample for gpu, sample in parse_dcgm(text, self._host, t_s) if gpu.uuid in wanted}

    def _scrape(self) -> str:
        status, body = call(self._address, self._path, timeout_s=TIMEOUT_S)
        if status != 200:
            raise Unreachable(f"HTTP {status}")
        return body.decode(errors="replace")
