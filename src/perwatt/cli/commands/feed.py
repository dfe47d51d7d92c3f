from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from perwatt.cli.options import Json, Verbose, print_json, urls_and_file
from perwatt.host.secrets import environment_key
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.units import parse_list, parse_seconds


def feed(
    words: Annotated[list[str], typer.Argument(metavar="REQUESTS.jsonl", hidden=True)],
    url: Annotated[list[str], Option("--url", metavar="URL", help="A replica, with or without /v1. May be repeated.")],
    out: Annotated[Path, Option(metavar="RESULTS.jsonl", help="Rows are added here. The same command resumes.")],
    model: Annotated[
        str | None, Option(metavar="NAME", help="For rows that name none, or one that is not served.")
    ] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", min=1, help="For rows that set no limit.")] = None,
    api: Annotated[str, Option("--api", metavar="API", help="For plain prompts: completions or chat.")] = "completions",
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Remove the error rows, and send those again.")
    ] = False,
    timeout: Annotated[str, Option(metavar="TIME", help="The longest wait for one reply.")] = "1h",
    concurrency: Annotated[int | None, Option(metavar="N", min=1, help="Fix it, for each replica.")] = None,
    processes: Annotated[int | None, Option(metavar="N", min=1, max=64, help="[default: as many as needed]")] = None,
    gpus: Annotated[str, Option(metavar="0,1|UUIDS|none", help="The GPUs to meter. [default: the servers']")] = "",
    dcgm: Annotated[str, Option(metavar="URL,...", help="dcgm-exporters that meter GPUs on other hosts.")] = "",
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run a batch job as fast as the replicas allow. The input may be `-`, for stdin."""
    from perwatt.feed.job import Options
    from perwatt.feed.rows import Defaults
    from perwatt.feed.run import run_feed
    from perwatt.report.feed import progress_line, show_feed
    from perwatt.router.config import backend_url

    given, file = urls_and_file(url, words, "file of requests")
    urls = tuple(dict.fromkeys(map(backend_url, given)))
    if file is None:
        raise InputError("Give one file of requests, or - for standard input.")
    if api.lower() not in (apis := ("completions", "chat")):
        raise InputError(f'--api does not take "{api}". {did_you_mean(api, apis)}')
    if not (timeout_s := parse_seconds(timeout, "--timeout")):
        raise InputError("--timeout must be above 0.")
    key = environment_key()
    if not (key.isascii() and key.isprintable()):
        raise InputError("OPENAI_API_KEY holds a character that no header can carry.")

    options = Options(urls, key, timeout_s, concurrency, processes)
    defaults = Defaults(model, max_tokens, chat=api.lower() == "chat", text=file.suffix.lower() == ".txt")
    named_gpus, exporters = parse_list(gpus), parse_list(dcgm)
    with progress_line() as (say, show):
        try:
            result = run_feed(
                file,
                out,
                options,
                defaults,
                gpus=named_gpus,
                dcgm=exporters,
                retry_failed=retry_failed,
                say=say,
                show=show,
            )
        except KeyboardInterrupt:
            say("Interrupted. The same command resumes.")
            raise
    if as_json:
        print_json(result)
    else:
        show_feed(result, out)
    raise typer.Exit(0 if result.rows_ok else 1)
