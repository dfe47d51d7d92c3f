"""GPU histories with known readings, and runs that hold them."""

from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.records.load import Load
from perwatt.records.run import Run

GPU = Gpu(uuid="GPU-a", name="A10", host="here", index=0)


def history(until_s=12, every_s=0.1, gpu=GPU, idle_w=None, refresh_s=None, from_s=0, **readings):
    """By default a steady 200 W on both sensors. A reading is a constant, or a function of time."""
    readings = {"power_w": 200, "energy_j": lambda t: 1e6 + 200 * t} | readings
    times = [from_s + step * every_s for step in range(round((until_s - from_s) / every_s) + 1)]
    samples = [GpuSample(t_s=t, **{k: v(t) if callable(v) else v for k, v in readings.items()}) for t in times]
    return GpuHistory(info=gpu, samples=samples, idle_power_w=idle_w, refresh_s=refresh_s)


def run_of(*gpus, window=(1, 11), **more):
    return Run(
        load=Load(classes={}), window_start_s=window[0], window_end_s=window[1], requests=[], gpus=[*gpus], **more
    )
