from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from perwatt.cli.options import Json, Verbose, print_json

PROBLEM_FOUND = 3

Text = str | None
Texts = list[str] | None
Number = float | None


def doctor(
    context: typer.Context,
    paths: Annotated[list[Path] | None, typer.Argument(metavar="FILE|FOLDER", readable=False, hidden=True)] = None,
    url: Annotated[Texts, Option("--url", metavar="URL", help="A server to watch. Repeat it for replicas.")] = None,
    command: Annotated[
        Text, Option(metavar="TEXT", help="A launch command to check, in quotes. It is not run.")
    ] = None,
    file: Annotated[
        Text, Option("--from", metavar="FILE[:NAME]", help="A deployment file whose command to check. It is not run.")
    ] = None,
    model: Annotated[Text, Option(metavar="NAME", help="For the ceilings: a model's name, or its config.json.")] = None,
    tokens_per_s: Annotated[Number, Option(metavar="N", help="Output tokens a second, of all requests.")] = None,
    link_gbps: Annotated[Number, Option(metavar="N", help="The link between the GPUs, in gigabits a second.")] = None,
    concurrency: Annotated[Number, Option(metavar="N", help="The requests that your clients keep open.")] = None,
    card: Annotated[Text, Option(metavar="GPU[:COUNT]", help="The GPUs, where the files don't name them.")] = None,
    duration: Annotated[str, Option(metavar="TIME", help="How long to watch.")] = "10s",
    gpus: Annotated[Text, Option(metavar="0,1|UUIDS|none", help="The GPUs to watch. [default: the server's]")] = None,
    dcgm: Annotated[Texts, Option(metavar="URL,...", help="dcgm-exporters that show GPUs on other hosts.")] = None,
    ray: Annotated[Text, Option(metavar="ADDRESS", help="Watch the GPUs of every node of this Ray cluster.")] = None,
    probe: Annotated[bool, Option("--probe", help="Then send a small load, to test priority and blocking.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save what was seen, without secrets or prompts.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with status 3 when a problem is found.")] = False,
    verbose: Verbose = False,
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
    from perwatt import api
    from perwatt.report.doctor import show_diagnosis

    flags = {name: value for name, value in context.params.items() if value is not None}
    del flags["as_json"], flags["strict"]
    flags.pop("verbose", None)
    diagnosis = api.doctor(flags.pop("paths", ()), **flags, progress=True)
    if as_json:
        print_json(diagnosis)
    else:
        show_diagnosis(diagnosis)
    if strict and any(finding.severity == "problem" for finding in diagnosis.findings):
        raise typer.Exit(PROBLEM_FOUND)
