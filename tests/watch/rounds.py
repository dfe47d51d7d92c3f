"""Rounds of readings for a watcher: made up, or from a simulated deployment."""

import numpy as np

from perwatt.records.engine import EngineSample
from perwatt.records.gpu import Gpu, GpuSample
from perwatt.watch.ledger import Scrape
from perwatt.watch.watcher import Round

PERIOD_S, WINDOW_S = 5.0, 30.0
GPU = Gpu(uuid="GPU-a", name="NVIDIA A10", host="here", index=0, power_limit_w=150)
GONE, SILENT = Scrape(fault="nothing listens there"), Scrape(fault="it does not answer")


def scrape(tokens, t_s=0, started=None, age_s=None, **more):
    sample = EngineSample(t_s=t_s, output_tokens=tokens, **{"running": 1, "waiting": 0} | more)
    return Scrape(ranks={"0": sample}, started=started, age_s=age_s)


def round_of(t_s, scrapes, gpu=GPU, launches=None, **reading):
    samples = {gpu.uuid: GpuSample(t_s=t_s, **reading)} if reading else {}
    return Round(t_s=t_s, gpus=[gpu], samples=samples, scrapes=scrapes, launches=launches or {})


def rounds_of(runs):
    """What one engine's /metrics and its GPUs would show, were these runs one after another."""
    began_s, spent_j, before = 0.0, {}, np.zeros(6)
    for run in runs:
        times = np.arange(run.window_start_s, run.window_end_s + 1e-6, PERIOD_S)
        counts = _counts(run, times)
        joules = {gpu.info.uuid: _at(times, gpu.samples, "energy_j") for gpu in run.gpus}
        running = _at(times, run.engines[0].samples, "running")
        for place in range(1, len(times)):
            t_s = began_s + place * PERIOD_S
            prompt, output, finished, first, ttft_s, decode_s = map(float, before + counts[:, place] - counts[:, 0])
            engine = scrape(
                output, t_s, prompt_tokens=prompt, finished=finished, first_tokens=first, ttft_total_s=ttft_s,
                decode_total_s=decode_s, running=round(running[place]), pace_s=run.engines[0].samples[-1].pace_s,
            )  # fmt: skip
            samples = {
                uuid: GpuSample(t_s=t_s, energy_j=float(spent_j.get(uuid, 0) + each[place] - each[0]))
                for uuid, each in joules.items()
            }
            yield Round(t_s=t_s, gpus=[gpu.info for gpu in run.gpus], samples=samples, scrapes={"e": engine})
        began_s, before = t_s, before + counts[:, -1] - counts[:, 0]
        spent_j = {uuid: sample.energy_j for uuid, sample in samples.items()}


def _at(times, samples, field):
    return np.interp(times, [s.t_s for s in samples], [getattr(s, field) for s in samples])


def _counts(run, times):
    served = [r for r in run.requests if r.first_token_s is not None]
    sent, first, last, prompt, output = np.array(
        [(r.sent_s, r.first_token_s, r.last_token_s, r.prompt_tokens or 0, r.output_tokens) for r in served]
        or [[0] * 5]
    ).T
    began = (times[:, None] >= first).astype(float)
    done = np.clip((times[:, None] - first) / np.maximum(last - first, 1e-9), 0, 1)
    made = began.sum(1) + done @ (output - 1)
    return np.array(
        [began @ prompt, made, (done == 1).sum(1), began.sum(1), began @ (first - sent), done @ (last - first)]
    )
