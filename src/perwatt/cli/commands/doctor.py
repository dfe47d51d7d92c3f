from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from perwatt.cli.options import Json
from perwatt.records.errors import InputError

Text = str | None
Texts = list[str] | None
Figure = float | None


def doctor(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE|FOLDER",
            readable=False,
            hidden=True,
        ),
    ] = None,
    url: Annotated[Texts, Option("--url", metavar="URL", help="A server to watch. Repeat it for replicas.")] = None,
    command: Annotated[
        Text, Option(metavar="TEXT", help="A launch command to check, in quotes. It is not run.")
    ] = None,
    model: Annotated[Text, Option(metavar="NAME", help="For the ceilings: a model's name, or its config.json.")] = None,
    tokens_per_s: Annotated[Figure, Option(metavar="N", help="Output tokens a second, of all requests.")] = None,
    link_gbps: Annotated[Figure, Option(metavar="N", help="The link between the cards, in gigabits a second.")] = None,
    concurrency: Annotated[Figure, Option(metavar="N", help="The requests that your clients keep open.")] = None,
    card: Annotated[Text, Option(metavar="GPU[:COUNT]", help="The cards, where the files don't name them.")] = None,
    duration: Annotated[str, Option(metavar="TIME", help="How long to watch.")] = "10s",
    gpus: Annotated[Text, Option(metavar="0,1|UUIDS|none", help="The cards to watch. [default: the server's]")] = None,
    dcgm: Annotated[Texts, Option(metavar="URL,...", help="dcgm-exporters that show cards on other hosts.")] = None,
    ray: Annotated[Text, Option(metavar="ADDRESS", help="Watch the cards of every node of this Ray cluster.")] = None,
    probe: Annotated[bool, Option("--probe", help="Then send a small load, to test priority and blocking.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save what was seen, without secrets or prompts.")] = None,
    as_json: Json = False,
) -> None:
    """Say why a GPU or a server is slow, idle or drawing little power.

    FILE is saved output, or - for standard input. The files are one machine, and so is each folder.

    \b
    perwatt doctor
    perwatt doctor --url http://127.0.0.1:8000 --probe
    perwatt doctor head/ worker/ --model deepseek-v4-flash --tokens-per-s 30 --link-gbps 200
    perwatt doctor --command "vllm serve MODEL --swap-space 0"
    """
    from perwatt.captures.saved import check_destination, save_evidence
    from perwatt.doctor.consult import Question, gather
    from perwatt.doctor.diagnosis import diagnosis_of
    from perwatt.records.units import parse_seconds
    from perwatt.report.doctor import show_diagnosis
    from perwatt.report.terminal import say
    from perwatt.system.files import to_json
    from perwatt.system.secrets import without_secrets

    question = Question(
        paths=paths or [],
        urls=url or [],
        dcgm=_items(",".join(dcgm or [])),
        gpus=_items(gpus or ""),
        duration_s=parse_seconds(duration, "--duration"),
        probe=probe,
        command=command,
        model=model,
        card=card,
        tokens_per_s=tokens_per_s,
        concurrency=concurrency,
        link_gbps=link_gbps,
    )
    if save:
        check_destination(save)
    tell = partial(say, stderr=True)
    if ray:
        from perwatt.rigs.ray.span import watching_cards

        if question.dcgm:
            raise InputError("--ray and --dcgm both say where the cards are. Give one of them.")
        with watching_cards(ray, next(iter(question.urls), None), question.gpus, tell) as cards:
            reading = gather(question, tell, cards)
    else:
        reading = gather(question, tell)
    if save:
        save_evidence(save, reading.machines)
        reading.notes.append(f"The evidence is saved in {save}. `perwatt doctor` reads that file.")
    diagnosis = without_secrets(diagnosis_of(reading))
    if as_json:
        typer.echo(to_json(diagnosis), nl=False)
    else:
        show_diagnosis(diagnosis)


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()
