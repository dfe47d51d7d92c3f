"""The governor on a simulated server, in virtual time."""

from collections.abc import Callable

from msgspec.structs import replace

from perwatt.govern.governor import Governor
from perwatt.govern.idle import CLOCK_CHANGE_S, NOTICE_S
from perwatt.govern.journal import Journal
from perwatt.govern.options import Options, setup_of
from perwatt.govern.plan import Plan
from perwatt.govern.policy import OWN, Clocks, Setting
from perwatt.govern.proof import Block
from perwatt.govern.tally import Tally
from perwatt.govern.traffic import Reading, Traffic, histograms_of
from perwatt.knobs.families import CLOCK, is_pace
from perwatt.records.govern_result import GovernResult
from perwatt.records.study import Study
from perwatt.results.new_folder import unused_folder
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.steered import Served

STEADY_LOAD_S = 4 * 3600.0  # how long traffic with no end of its own is played


class SimulatedGovernor:
    def __init__(self, study: Study, options: Options) -> None:
        self._options = options
        self._setup = setup_of(options, [each.slo for each in study.workload.values()], simulated=True)
        if (studied := self._setup.engine) and not (study.engine.model or study.engine.command):
            engine = replace(study.engine, model=studied.model, command=studied.command, kind=studied.kind)
            study = replace(study, engine=engine)
        rig = SimulatedRig(study)
        rig.apply({knob: value for knob, value in self._setup.recipe.items() if knob != CLOCK and not is_pace(knob)})
        has_end = study.requests or any(each.trace or each.requests for each in study.workload.values())
        duration_s = options.duration_s or study.duration_s or (None if has_end else STEADY_LOAD_S)
        self.run = rig.steered(replace(study.load, warmup_s=0.0, duration_s=duration_s))
        gpu = rig.facts.gpus[0]
        self._clocks = Clocks(gpu.min_sm_clock_mhz or 0, gpu.max_sm_clock_mhz or 0) if options.gpu_control else None
        self.notes = [*self._setup.notes, *(note.text for note in rig.facts.notes if note.importance != "detail")]
        if len({frozenset(each.slo.items()) for each in study.workload.values()}) > 1:
            self.notes.append("A server's metrics don't tell classes apart, so the strictest SLO holds for all.")
        self.plan = Plan(
            seed=study.seed,
            block_s=options.block_s,
            holdout=options.holdout,
            limits=self._setup.limits,
            gpu_control=options.gpu_control,
            replicas=self.run.replicas,
            gpus=len(rig.facts.gpus),
            simulated=True,
        )

    def play(self, tally: Tally, keep: Callable[[Block], None]) -> None:
        run, plan, replicas = self.run, self.plan, range(self.run.replicas)
        governor = Governor(tally, [self._setup.policy(plan, self._clocks) for _ in replicas], keep)
        period_s = self._options.period_for(run.replicas)
        in_force, served = [OWN for _ in replicas], [run.served(replica) for replica in replicas]
        rounds = 0
        # Traffic that ends just before a block does still finishes that block.
        while not tally.stopped and (not run.done or 0 < -run.now_s % plan.block_s < plan.washout_s):
            rounds += 1
            while any(each.asleep for each in in_force) and run.now_s + NOTICE_S < rounds * period_s:
                busy = [replica for replica in replicas if run.has_work(replica)]
                run.run_until(run.now_s + NOTICE_S / 2)
                self._put({replica: governor.policies[replica].wake() for replica in busy}, in_force)
            last_s = (rounds - 1) * period_s
            run.run_until(rounds * period_s)
            before, served = served, [run.served(replica) for replica in replicas]
            readings = [self._reading(*pair, rounds * period_s - last_s) for pair in zip(before, served, strict=True)]
            self._put(dict(enumerate(governor.step(run.now_s, readings, run.joules))), in_force)
        governor.close()
        if run.failed:
            self.notes.append(f"The simulated server refused {run.failed:,} requests, which count in neither arm.")

    def _put(self, settings: dict[int, Setting], in_force: list[Setting]) -> None:
        """A pace takes effect at once, and a clock after the time that a real change takes."""
        run, late = self.run, []
        for replica, setting in settings.items():
            before, in_force[replica] = in_force[replica], setting
            if setting.pace_s != before.pace_s:
                run.steer(replica, setting.pace_s, before.clock_mhz)
            if setting.clock_mhz != before.clock_mhz:
                late.append(replica)
        if late:
            run.run_until(run.now_s + CLOCK_CHANGE_S)
            for replica in late:
                run.steer(replica, in_force[replica].pace_s, in_force[replica].clock_mhz)

    def _reading(self, before: Served, now: Served, seconds: float) -> Reading:
        latency = histograms_of(now.latency.counts, now.latency.sums)
        traffic = Traffic(
            seconds=seconds,
            requests=latency["ttft"].count if "ttft" in latency else 0.0,
            prompt_tokens=now.prompt_tokens - before.prompt_tokens,
            output_tokens=now.output_tokens - before.output_tokens,
            latency=latency,
        )
        return Reading(traffic=traffic, running=now.running, waiting=now.waiting, can_pace=self.run.can_pace)


def simulate(study: Study, options: Options, show: Callable[[GovernResult], None]) -> GovernResult:
    """`show` gets the result so far after each block."""
    simulated, price = SimulatedGovernor(study, options), options.price_per_kwh or study.price_per_kwh
    with unused_folder(options.out) as folder:
        journal = Journal(folder, simulated.plan)

        def keep(block: Block) -> None:
            journal.keep(block)
            show(journal.tally.result(price, simulated.notes))

        simulated.play(journal.tally, keep)
        journal.show(result := journal.tally.result(price, simulated.notes))
    return result
