"""Waits before a run: for the GPUs to idle, so that idle power can be read, and for their temperature to settle."""

import time
from collections.abc import Sequence

from perwatt.analysis.gpu_series import Window, inside, rise
from perwatt.gpu.sampler import GpuReader, Meter, sampling
from perwatt.records.gpu import GpuHistory

IDLE_S = 1.0
IDLE_PATIENCE_S = 5.0  # a GPU keeps its clocks up for some seconds after its last work
IDLE_PCT = 2.0
IDLE_SLOPE = 0.05  # of the power, over IDLE_S
LEVEL_S = 30.0
LEVEL_C = 1.0


def idle_power_w(sources: Sequence[GpuReader]) -> dict[str, float | None]:
    """By UUID. None for a GPU that did not stay idle at a steady power for a whole second."""
    with sampling(sources, time.monotonic()) as meter:
        time.sleep(IDLE_S if sources else 0)
        while True:
            now_s, histories = meter.now_s(), meter.histories()
            found = {history.info.uuid: _idle_w(history, (now_s - IDLE_S, now_s)) for history in histories}
            awaited = [h for h in histories if found[h.info.uuid] is None and _reports_power_and_use(h)]
            if not awaited or now_s >= IDLE_PATIENCE_S:
                return found
            time.sleep(IDLE_S / 4)


def levelled_off(meter: Meter) -> bool:
    """No GPU's temperature has moved by a degree in the last half minute."""
    now_s = meter.now_s()
    changes = (rise(history, "temperature_c", (now_s - LEVEL_S, now_s)) for history in meter.histories())
    return now_s >= LEVEL_S and all(abs(change or 0) < LEVEL_C for change in changes)


def _reports_power_and_use(history: GpuHistory) -> bool:
    return any(sample.power_w is not None and sample.utilization_pct is not None for sample in history.samples)


def _idle_w(history: GpuHistory, window: Window) -> float | None:
    _, utilization = inside(history, "utilization_pct", window)
    _, watts = inside(history, "power_w", window)
    if len(utilization) == 0 or len(watts) == 0 or utilization.max() > IDLE_PCT:
        return None
    if abs(rise(history, "power_w", window) or 0) > IDLE_SLOPE * watts.mean():
        return None
    return float(watts.mean())
