"""What each command does, for scripts and notebooks. The names in `__all__` are public: see docs/api.md.

Each function imports what it needs, so that no command waits for another's libraries.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from perwatt.host.files import error_of
from perwatt.host.secrets import redact, without_secrets
from perwatt.records.audit_result import AuditResult
from perwatt.records.bench_result import BenchResult
from perwatt.records.check_result import CheckResult
from perwatt.records.diagnosis import Diagnosis
from perwatt.records.errors import InputError
from perwatt.records.errors import PerwattError as Error
from perwatt.records.listener import Listener
from perwatt.records.note import texts
from perwatt.records.study import Study
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import TuneResult
from perwatt.records.units import parse_list, parse_seconds, parse_share
from perwatt.report import terminal
from perwatt.report.progress import live_progress
from perwatt.results.new_folder import new_folder, unused_folder

if TYPE_CHECKING:
    from perwatt.tune.side_by_side import SideBySide
    from perwatt.tune.tuner import Tuner

__all__ = ["Error", "audit", "bench", "check", "doctor", "load", "sweep", "tune"]

AnyPath = str | PathLike[str]
AnyStudy = AnyPath | Mapping[str, Any] | Study
Words = str | Iterable[str]


@contextmanager
def _redacted_errors() -> Iterator[None]:
    """Every error as an Error, with no secret in it: a notebook keeps what it showed."""
    try:
        yield
    except Error as error:
        error.args = (redact(str(error)),)
        raise
    except OSError as error:
        raise error_of(error) from None


@_redacted_errors()
def bench(
    study: AnyStudy, *, out: AnyPath | None = None, settings: Mapping[str, Any] | None = None, progress: bool = False
) -> BenchResult:
    """Measure latency, throughput and joules per token once, with a value for each knob in `settings`."""
    from perwatt.measure.bench import measure
    from perwatt.report.html import write_report
    from perwatt.rigs.choose import open_rig

    folder = Path(out or new_folder("bench"))
    study = _with_settings(_study(study, folder, progress), settings or {})
    with unused_folder(folder):
        with _listening(progress) as listener, open_rig(study, folder, tuning=False, say=listener.say) as rig:
            result = measure(study, study.settings, rig, folder, listener)
        write_report(folder)
    return result


@_redacted_errors()
def tune(study: AnyStudy, *, out: AnyPath | None = None, progress: bool = False) -> TuneResult:
    """Search for better settings, prove them, and write the recipe. The same study and `out` resume."""
    from perwatt.report.html import write_report
    from perwatt.results.study_folder import claimed
    from perwatt.rigs.choose import open_rigs
    from perwatt.tune.side_by_side import tuner_for

    folder = Path(out or new_folder("tune"))
    study = _study(study, folder, progress, resumes=True)
    if unlisted := study.settings.keys() - study.knobs.keys():
        raise InputError(f"`settings` are for bench. To tune, put {min(unlisted)} under `knobs`, or in the command.")
    say = _saying(progress)
    with claimed(folder, study):
        with open_rigs(study, folder, tuning=True, say=lambda line: say(line)) as rigs:
            tuner = tuner_for(study, rigs, folder)
            if progress:
                terminal.show_plan(
                    tuner.history.plan, goal=tuner.history.goal.name, lines=_outlook(tuner), dry_run=False
                )
            with _listening(progress) as listener:
                say = listener.say  # A line that went past the live display would tear it.
                result = tuner.run(listener)
        write_report(folder)
    return cast(TuneResult, without_secrets(result))


@_redacted_errors()
def sweep(
    study: AnyStudy,
    *,
    out: AnyPath | None = None,
    rates: str | float | Iterable[float] = (),
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> SweepResult:
    """Measure latency and energy at these requests a second, or else at those that find the capacity.

    The same study and `out` resume a sweep that was stopped.
    """
    from perwatt.measure.sweep import run
    from perwatt.measure.sweep.kept import check_unfinished
    from perwatt.report.html import write_report
    from perwatt.results.study_folder import claimed
    from perwatt.rigs.choose import open_rig

    folder = Path(out or new_folder("sweep"))
    study = _with_settings(_study(study, folder, progress, resumes=True, sweeps=True), settings or {})
    asked = run.checked_rates(rates if isinstance(rates, str) else _listed(rates), study)
    check_unfinished(folder)
    with claimed(folder, study, "sweep"):
        # It overloads the server on purpose, so it refuses a busy one as a tune does.
        with _listening(progress) as listener, open_rig(study, folder, tuning=True, say=listener.say) as rig:
            result = run.sweep(study, asked, rig, folder, listener)
        write_report(folder)
    return result


@_redacted_errors()
def check(
    folder: AnyPath, *, tolerance: str | float = "10%", command: Words = (), progress: bool = False, **target: Any
) -> CheckResult:
    """Run a stored result again, on its own target or another. The keywords are the command's flags, and `from_`."""
    from perwatt.inputs.quoting import split_command
    from perwatt.measure.check.run import check
    from perwatt.measure.check.target import (
        check_same_requests,
        say_if_no_longer_simulated,
        settings_to_apply,
        show_stored_command,
    )
    from perwatt.results.new_folder import scratch_folder
    from perwatt.results.read import read_folder
    from perwatt.rigs.choose import open_rig
    from perwatt.study.flags import retargeted, target_flags

    share, flags = parse_share(tolerance, "--tolerance"), target_flags(target)
    words = split_command(command, "command") if isinstance(command, str) else list(map(str, command))
    saved = read_folder(Path(folder))
    study = retargeted(saved.folder / "study.json", words, flags)
    check_same_requests(saved, study)
    study = _with_settings(replace(study, settings={}), settings_to_apply(saved, study, file_given="from_" in flags))
    with (
        scratch_folder() as logs,
        _listening(progress) as listener,
        open_rig(study, logs, tuning=True, say=listener.say) as rig,
    ):
        if not words and "from_" not in flags:
            show_stored_command(study, listener)
        else:
            say_if_no_longer_simulated(saved, study, listener)
        return cast(CheckResult, without_secrets(check(saved, study, share, rig, listener)))


def dry_run(study: Study) -> dict[str, Any]:
    """What `tune` would try, and how long that would take."""
    from perwatt.rigs.choose import open_rigs
    from perwatt.tune.side_by_side import tuner_for

    with ExitStack() as stack:
        unused = stack.enter_context(tempfile.TemporaryDirectory())
        study = _study(study, Path(unused), progress=True)
        rigs = stack.enter_context(open_rigs(study, Path(unused), tuning=True, say=_say))
        tuner = tuner_for(study, rigs, Path(unused))
        history = tuner.history
        return {
            "simulated": history.facts.simulated,
            "goal": history.goal.name,
            "plan": history.plan,
            "notes": _outlook(tuner),
        }


@_redacted_errors()
def doctor(
    *files: AnyPath | Iterable[AnyPath],
    url: Words = (),
    gpus: Words = (),
    dcgm: Words = (),
    duration: str = "10s",
    ray: str | None = None,
    save: AnyPath | None = None,
    progress: bool = False,
    **known: Any,
) -> Diagnosis:
    """Say why a GPU or a server is slow or idle. The keywords are the command's flags, with `_` for `-`."""
    from perwatt.doctor.consult import Question, gather
    from perwatt.doctor.diagnosis import diagnosis_of
    from perwatt.doctor.saved import check_destination, save_evidence

    question = Question(
        paths=[Path(path) for given in files for path in _listed(given)],
        urls=_listed(url),
        dcgm=parse_list(*_listed(dcgm)),
        gpus=parse_list(*_listed(gpus)),
        duration_s=parse_seconds(duration, "--duration"),
        **known,
    )
    if save:
        check_destination(Path(save))
    say = _saying(progress)
    if ray:
        from perwatt.rigs.ray.span import watching_gpus

        if question.dcgm:
            raise InputError("--ray and --dcgm both say where the GPUs are. Give one of them.")
        with watching_gpus(ray, next(iter(question.urls), None), question.gpus, say) as cluster_gpus:
            reading = gather(question, say, cluster_gpus)
    else:
        reading = gather(question, say)
    if save:
        save_evidence(Path(save), reading.machines)
        reading.notes.append(f"The evidence is saved in {save}. `perwatt doctor` reads that file.")
    return cast(Diagnosis, without_secrets(diagnosis_of(reading)))


@_redacted_errors()
def audit(
    prometheus: AnyPath | Iterable[AnyPath], *, out: AnyPath | None = None, progress: bool = False, **flags: Any
) -> AuditResult:
    """Say what a fleet would save. The keywords are the command's flags, with `_` for `-`, and `files` for --from."""
    from perwatt.audit import run
    from perwatt.audit.question import question_of
    from perwatt.host.files import write_file, write_json
    from perwatt.report.audit import audit_page

    question = question_of(prometheus, **flags)
    with unused_folder(Path(out or new_folder("audit"))) as folder:
        result = cast(AuditResult, without_secrets(run.audit(question, _saying(progress))))
        write_json(folder / "result.json", result)
        write_file(folder / "report.html", audit_page(result))
    return result


@_redacted_errors()
def load(folder: AnyPath) -> BenchResult | TuneResult | SweepResult:
    """The result that `bench`, `tune` or `sweep` left in a folder."""
    from perwatt.results.read import read_folder

    return read_folder(Path(folder)).result


def _study(given: AnyStudy, folder: Path, progress: bool, *, resumes: bool = False, sweeps: bool = False) -> Study:
    """With its replicas and its traffic filled in. One that `resumes` in the folder keeps those that it began with."""
    from perwatt.host.files import read_json
    from perwatt.study.file import study_of
    from perwatt.study.fleet import with_replicas
    from perwatt.study.traffic_study import with_traffic

    begun = read_json(folder / "study.json", Study) if resumes and (folder / "study.json").is_file() else None
    say = _saying(progress)
    study = with_traffic(with_replicas(study_of(given), begun, say), begun, say, needs_rate=not sweeps)
    if not any(kind.prometheus for kind in study.workload.values()):
        return study
    from perwatt.audit.load import with_prometheus_load

    return with_prometheus_load(study, begun, folder, say, sizes_fleet=sweeps)


def _with_settings(study: Study, settings: Mapping[str, Any]) -> Study:
    """For a command that measures one setting, and searches nothing."""
    from perwatt.study.file import checked_settings

    if not isinstance(settings, Mapping):
        kind = type(settings).__name__
        raise InputError(f'settings must map each knob to its value, as in {{"pace.tpot": "25ms"}}, not be a {kind}.')
    settings = checked_settings({**study.settings, **settings}, study, "settings:")
    knobs = {knob: [value] for knob, value in settings.items()}
    return replace(study, settings=settings, knobs=knobs, gpu_control=False if study.gpu_control is False else None)


def deployment_file(folder: Path, form: str) -> tuple[str, list[str]]:
    """A tune's recipe as a new file in this format, and the steps that deploy it."""
    from perwatt.deploy.write.changed_file import new_file
    from perwatt.deploy.write.recipe import longest_reply_s
    from perwatt.results.journal import stored_facts
    from perwatt.results.read import read_folder

    saved = read_folder(folder)
    if not isinstance(saved.result, TuneResult) or not saved.study:
        raise InputError(f"{folder} holds no recipe. --as takes the folder of a `perwatt tune`, with its study.json.")
    facts, reply_s = stored_facts(saved.folder), longest_reply_s(saved.result)
    return new_file(form.strip().lower(), saved.study, facts, saved.settings, reply_s)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _listening(progress: bool) -> AbstractContextManager[Listener]:
    return live_progress() if progress else nullcontext(Listener())


def _saying(progress: bool) -> Callable[[str], None]:
    return _say if progress else Listener().say


def _say(line: str) -> None:
    terminal.say(line, stderr=True)


def _outlook(tuner: "Tuner | SideBySide") -> list[str]:
    return [*texts(tuner.notes), *texts(tuner.history.facts.notes), *tuner.outlook()]
