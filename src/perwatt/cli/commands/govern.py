# ruff: noqa: RUF009  (Typer reads each flag from the default of its field.)

import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from perwatt.cli.engine_command import engine_command
from perwatt.cli.options import Json, Out, print_json
from perwatt.cli.study_options import StudyCommand, StudyFlags, Values, given_flags, given_study
from perwatt.records.errors import InputError

if TYPE_CHECKING:
    from perwatt.govern.live import Servers
    from perwatt.govern.options import Options
    from perwatt.records.govern_result import GovernResult

STOPPED = 3
PAGE_EVERY_S = 3600
_FOR_LIVE = ("url", "gpus", "dcgm", "slo", "duration", "price_per_kwh", "seed", "tolerance")
_NOT_OFFERED = (
    "kind tokenizer start_timeout warmup settle stall processes goal ray price_per_gpu_hour peak_rate allow_live"
)


@dataclass
class GovernFlags(StudyFlags):
    url: Values = Option(None, "--url", metavar="URL", help="A server to govern. Repeat it for replicas.")
    gpus: Values = Option(None, "--gpus", metavar="0,1|UUIDS|none", help="Once, or for each --url. [default: theirs]")
    duration: Values = Option(None, "--duration", metavar="TIME", help="End with a verdict after so long.")
    seed: Values = Option(None, "--seed", metavar="N", help="Decides the order of the blocks, and simulated traffic.")
    price_per_kwh: Values = Option(None, "--price-per-kwh", metavar="PRICE", help="Adds the money that is saved.")
    tolerance: Values = Option(
        None, "--tolerance", metavar="SHARE", help="How much worse a p95 with no SLO may get. [default: 10%]"
    )


class Command(StudyCommand):
    flags = GovernFlags
    only = tuple(field.name for field in fields(GovernFlags) if field.name not in _NOT_OFFERED.split())


def govern(
    context: typer.Context,
    control: Annotated[
        list[Path] | None, Option(metavar="FILE", help="The servers' control file. Once, or for each --url.")
    ] = None,
    against: Annotated[Path | None, Option(metavar="FOLDER", help="Start from this study's recipe and limits.")] = None,
    gpu_control: Annotated[bool, Option(help="Also set the GPUs' clock. It needs root.")] = False,
    holdout: Annotated[
        str | None,
        Option(metavar="SHARE", help="Time left ungoverned. [default: 10%; 50% with --duration or --simulate]"),
    ] = None,
    block: Annotated[str, Option(metavar="TIME", help="The length of a block of the proof.")] = "10m",
    period: Annotated[
        str | None, Option(metavar="TIME", help="Between readings. [default: 2s; 5s for over two servers]")
    ] = None,
    same_host: Annotated[
        bool, Option("--same-host", help="The servers use this host's GPUs, though their URLs name other containers.")
    ] = False,
    port: Annotated[int, Option(metavar="N", help="Where to serve /metrics; 0 takes a free port.")] = 9478,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Save energy on a live server, and measure the saving against a holdout.

    It sends no load. Without --slo, latency stays flat. It exits with 3 if harm stopped it.

    \b
    perwatt govern --url http://127.0.0.1:8000 --control /run/perwatt/pace.json --duration 24h
    perwatt govern --simulate h100-sxm --model qwen3-8b --trace requests.csv --gpu-control
    perwatt govern --from compose.yaml > govern.diff
    """
    from perwatt import api
    from perwatt.govern.options import Options
    from perwatt.records.units import parse_seconds, parse_share
    from perwatt.report.govern import show_govern
    from perwatt.results.new_folder import new_folder

    flags = given_flags(context)
    is_live = "url" in flags
    default_holdout = 0.1 if is_live and "duration" not in flags else 0.5
    options = Options(
        out=out or new_folder("govern"),
        holdout=default_holdout if holdout is None else parse_share(holdout, "--holdout"),
        block_s=parse_seconds(block, "--block"),
        period_s=None if period is None else parse_seconds(period, "--period"),
        duration_s=_study_value(flags, "duration", "duration_s"),
        tolerance=_study_value(flags, "tolerance"),
        price_per_kwh=_study_value(flags, "price_per_kwh"),
        seed=_study_value(flags, "seed"),
        gpu_control=gpu_control,
        against=against,
    )
    if "from_" in flags and not flags.keys() & {"url", "simulate"}:
        own = {"--holdout": holdout, "--block": None if block == "10m" else block, "--period": period}
        unused = {"control": control, "against": against, "out": out, "json": as_json}
        return _print_diff(flags | {name: [value] for name, value in unused.items() if value}, own, options)
    if is_live:
        if engine_command(context):
            raise InputError("govern starts no server. Start it with `perwatt pace`, and leave out the command here.")
        result = _live(_servers(flags, control or [], host, port, same_host=same_host), options)
    else:
        from perwatt.govern.simulated import simulate

        if not flags.keys() & {"simulate", "file"} or not (study := given_study(context)).engine.simulate:
            raise InputError("Name the server with --url http://127.0.0.1:8000, or try it first with --simulate GPU.")
        result = simulate(
            api._study(study, options.out, progress=True), options, lambda so_far: _say_progress(so_far, 12)
        )
    _write_page(result, options.out)
    if as_json:
        print_json(result)
    else:
        show_govern(result, options.out)
    raise typer.Exit(STOPPED if result.verdict == "stopped" else 0)


def _study_value(flags: dict[str, Any], key: str, field: str = "") -> Any:
    from perwatt.inputs.yaml_values import convert_field
    from perwatt.records.study import Study

    return convert_field(flags[key][-1], Study, field or key, _flag_of(key)) if key in flags else None


def _print_diff(flags: dict[str, Any], own: dict[str, str | None], options: "Options") -> None:
    from perwatt.deploy.write.governor import governed_file
    from perwatt.govern.options import setup_of
    from perwatt.host.secrets import redact
    from perwatt.report.terminal import say

    passed_on = ("slo", "tolerance", "price_per_kwh", "gpus", "dcgm")
    if unused := sorted(flags.keys() - {"from_", *passed_on}):
        raise InputError(f"--from alone prints a diff that adds a governor, and has no use for {_flag_of(unused[0])}.")
    notes = setup_of(options, [_slo(flags)], simulated=False).notes
    words = [word for key in passed_on for value in flags.get(key, []) for word in (_flag_of(key), value)]
    words += [word for flag, value in own.items() if value for word in (flag, value)]
    if any(redact(word) != word or "$" in word for word in words):
        raise InputError("A flag holds a password or a `$`, which is not written into a file. Add that flag by hand.")
    diff, steps = governed_file(flags["from_"][-1], [*words, *["--gpu-control"] * options.gpu_control])
    typer.echo(diff, nl=False)
    for line in (*steps, *notes):
        say(line, stderr=True)


def _flag_of(key: str) -> str:
    return "a study file" if key == "file" else f"--{key.strip('_').replace('_', '-')}"


def _slo(flags: dict[str, Any]) -> Any:
    from perwatt.inputs.yaml_values import convert_field
    from perwatt.records.load import RequestClass
    from perwatt.records.units import parse_pairs

    return convert_field(parse_pairs(",".join(flags["slo"])), RequestClass, "slo", "--slo") if "slo" in flags else {}


def _servers(flags: dict[str, Any], controls: list[Path], host: str, port: int, *, same_host: bool) -> "Servers":
    from perwatt.govern.live import Servers
    from perwatt.records.units import parse_list

    if "file" in flags:
        raise InputError(f'"{flags["file"]}" has no flag. Give each server its own --url, and a study with --against.')
    if unused := sorted(flags.keys() - _FOR_LIVE):
        flag = _flag_of(unused[0])
        raise InputError(f"{flag} is for a simulation, and --url for a live server, which is sent no load. Keep one.")
    gpus, dcgm = [parse_list(each) for each in flags.get("gpus", [])], parse_list(*flags.get("dcgm", []))
    return Servers(
        urls=list(flags["url"]),
        controls=controls,
        gpus=gpus,
        dcgm=dcgm,
        slo=_slo(flags),
        same_host=same_host,
        host=host,
        port=port,
    )


def _live(servers: "Servers", options: "Options") -> "GovernResult":
    from perwatt.govern import live
    from perwatt.report.terminal import say

    written_s = time.monotonic()

    def show(result: "GovernResult") -> None:
        nonlocal written_s
        _say_progress(result, 1)
        if result.verdict == "stopped" or time.monotonic() - written_s > PAGE_EVERY_S:
            written_s = time.monotonic()
            _write_page(result, options.out)

    return live.govern(servers, options, lambda line: say(line, stderr=True), show)


def _say_progress(result: "GovernResult", every_blocks: int) -> None:
    from perwatt.report.govern import progress_line
    from perwatt.report.terminal import say

    if round(result.duration_s / result.block_s) % every_blocks == 0:
        say(progress_line(result), stderr=True)


def _write_page(result: "GovernResult", folder: Path) -> None:
    from perwatt.host.files import write_file
    from perwatt.report.govern import govern_page

    write_file(folder / "report.html", govern_page(result))
