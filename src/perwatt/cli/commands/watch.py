from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Texts = list[str] | None


def watch(
    url: Annotated[Texts, Option("--url", metavar="URL", help="A server to watch. Repeat it for replicas.")] = None,
    gpus: Annotated[str, Option(metavar="0,1|UUIDS|none", help="The GPUs. [default: the servers']")] = "",
    dcgm: Annotated[Texts, Option(metavar="URL,...", help="dcgm-exporters that show GPUs on other hosts.")] = None,
    against: Annotated[Path | None, Option(metavar="FOLDER", help="A result to report drift from.")] = None,
    port: Annotated[int, Option(metavar="N", help="Where to serve /metrics; 0 takes a free port.")] = 9477,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    period: Annotated[str, Option(metavar="TIME", help="Between readings.")] = "5s",
    window: Annotated[str, Option(metavar="TIME", help="What means cover. Drift covers ten.")] = "30s",
    duration: Annotated[str | None, Option(metavar="TIME", help="Stop after so long. [default: never]")] = None,
    file: Annotated[
        str | None, Option("--print", metavar="dashboard|alerts", help="Print a file for Grafana or Prometheus.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON each period.")] = False,
) -> None:
    """Serve joules per token, findings and drift from a study to Prometheus. It only reads.

    \b
    perwatt watch --url http://127.0.0.1:8000
    perwatt watch --url http://127.0.0.1:8000 --against results/
    """
    import msgspec

    from perwatt.host.secrets import without_secrets
    from perwatt.records.units import parse_list, parse_seconds
    from perwatt.report.watch import watch_view
    from perwatt.watch import serve

    if file is not None:
        typer.echo(serve.shipped_file(file), nl=False)
        return
    options = serve.Options(
        urls=url or [],
        gpus=parse_list(gpus),
        dcgm=parse_list(*dcgm or []),
        host=host,
        port=port,
        against=against,
        period_s=parse_seconds(period, "--period"),
        window_s=parse_seconds(window, "--window"),
        duration_s=None if duration is None else parse_seconds(duration, "--duration"),
    )

    def print_line(status: Any) -> None:
        typer.echo(msgspec.json.encode(without_secrets(status)).decode())

    if as_json:
        serve.watch(options, print_line)
    else:
        with watch_view() as show:
            serve.watch(options, show)
