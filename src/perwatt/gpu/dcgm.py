"""GPUs on other hosts, through dcgm-exporter."""

import re
import time
from collections import defaultdict
from urllib.parse import quote

from perwatt.gpu.nvml import event_names
from perwatt.net.http import Unreachable, address_of, call
from perwatt.net.prometheus import pattern_of, series_in
from perwatt.net.url import parse_url
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.gpu import Gpu, GpuSample

TIMEOUT_S = 2.0
DEFAULT_PORT = 9400
MIB = 1 << 20

_PREFIX = "DCGM_FI_DEV_"
_EVENT_COUNTERS = {"POWER_VIOLATION": "sw_power_cap", "THERMAL_VIOLATION": "sw_thermal"}  # in nanoseconds
_SERIES = [
    *("POWER_USAGE", "TOTAL_ENERGY_CONSUMPTION", "SM_CLOCK", "GPU_TEMP", "GPU_UTIL", "MEM_COPY_UTIL"),
    *("FB_USED", "FB_FREE", "POWER_MGMT_LIMIT", "CLOCKS_EVENT_REASONS", "CLOCK_THROTTLE_REASONS", *_EVENT_COUNTERS),
]
_WANTED = pattern_of(_PREFIX + name for name in _SERIES)


def parse_dcgm(text: str, host: str, t_s: float = 0.0) -> list[tuple[Gpu, GpuSample]]:
    """Each GPU of one scrape. MIG slices and pods repeat their GPU's figures, so they count once."""
    gpus: dict[str, dict[str, str]] = {}
    readings: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for series, labels, value in series_in(text, _WANTED):
        if (uuid := labels.get("UUID") or labels.get("uuid")) and _is_reading(value):
            gpus.setdefault(uuid, labels)
            readings[uuid].setdefault(series.removeprefix(_PREFIX), value)
    return [(_gpu(uuid, labels, readings[uuid], host), _sample(readings[uuid], t_s)) for uuid, labels in gpus.items()]


def _is_reading(value: float) -> bool:
    """DCGM marks a blank with a value just under 2^31, or from 2^47 up."""
    return 0 <= value < 2**47 and not 0x7FFFFFF0 <= value <= 0x7FFFFFFF


def _gpu(uuid: str, labels: dict[str, str], values: dict[str, float], host: str) -> Gpu:
    has_memory = "FB_USED" in values and "FB_FREE" in values
    return Gpu(
        uuid=uuid,
        name=labels.get("modelName", "unknown"),
        host=labels.get("Hostname") or labels.get("hostname") or host,
        index=int(labels["gpu"]) if re.fullmatch(r"[0-9]{1,4}", labels.get("gpu", "")) else None,
        memory_bytes=int((values["FB_USED"] + values["FB_FREE"]) * MIB) if has_memory else None,
        power_limit_w=values.get("POWER_MGMT_LIMIT") or None,
    )


def _sample(values: dict[str, float], t_s: float) -> GpuSample:
    energy_mj, used_mib = values.get("TOTAL_ENERGY_CONSUMPTION"), values.get("FB_USED")
    bits = values.get("CLOCKS_EVENT_REASONS", values.get("CLOCK_THROTTLE_REASONS"))
    return GpuSample(
        t_s=t_s,
        power_w=values.get("POWER_USAGE") or None,
        energy_j=None if energy_mj is None else energy_mj / 1000,
        sm_clock_mhz=values.get("SM_CLOCK"),
        temperature_c=values.get("GPU_TEMP"),
        utilization_pct=values.get("GPU_UTIL"),
        memory_utilization_pct=values.get("MEM_COPY_UTIL"),
        memory_used_bytes=None if used_mib is None else int(used_mib * MIB),
        events=None if bits is None else event_names(int(bits)),
        event_totals_s={name: values[key] / 1e9 for key, name in _EVENT_COUNTERS.items() if key in values} or None,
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
            self.gpus = [gpu for gpu, _ in parse_dcgm(self._scrape(), self._host)]
        except (ValueError, PerwattError) as error:
            raise InputError(
                f"--dcgm {url}: can't read it: {str(error).rstrip('.')}. "
                f"Give the exporter's address, such as http://HOST:{DEFAULT_PORT}/metrics."
            ) from None
        if not self.gpus:
            raise InputError(f"--dcgm {url}: it answers, but with no DCGM_FI_DEV_ series. Is it a dcgm-exporter?")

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
