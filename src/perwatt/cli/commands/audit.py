from typing import Annotated

import typer
from typer import Option

from perwatt.cli.options import Json, Out, Verbose, print_json
from perwatt.results.new_folder import new_folder

Text = str | None
Texts = list[str] | None


def audit(
    prometheus: Annotated[
        list[str], Option(metavar="URL|FILE", help="A Prometheus, or saved replies of its query_range.")
    ],
    since: Annotated[Text, Option(metavar="TIME", help="How far back to read. [default: 7d]")] = None,
    match: Annotated[Texts, Option(metavar="LABEL=VALUE,...", help="Only the engines with these labels.")] = None,
    files: Annotated[
        Texts, Option("--from", metavar="FILE...", help="Deployment files, for the models' real names and flags.")
    ] = None,
    more_files: Annotated[Texts, typer.Argument(metavar="", hidden=True)] = None,
    model: Annotated[
        Texts, Option(metavar="NAME=MODEL", help="The model behind a served name: a name or a config.json.")
    ] = None,
    simulate: Annotated[
        Text, Option(metavar="GPU[:COUNT]", help="The GPUs of one replica, where no metrics show them.")
    ] = None,
    slo: Annotated[
        Texts, Option(metavar="METRIC=TIME,...", help="Latency limits, such as ttft_p95=2s,tpot_p95=50ms.")
    ] = None,
    price_per_kwh: Annotated[Text, Option(metavar="PRICE", help="Adds what the electricity costs.")] = None,
    price_per_gpu_hour: Annotated[Text, Option(metavar="PRICE", help="Adds the GPUs' rent.")] = None,
    out: Out = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Say what a whole fleet would save, from its Prometheus. It only reads.

    A bearer token is read from PROMETHEUS_TOKEN, and Mimir's tenant from PROMETHEUS_TENANT.

    \b
    perwatt audit --prometheus http://prometheus:9090 --price-per-gpu-hour 2.50
    perwatt audit --prometheus http://prometheus:9090 --since 14d --match 'namespace="llm"' --from fleet.yaml
    """
    from perwatt import api
    from perwatt.report.audit import show_audit

    # Click takes one value for each flag, so the rest of `--from *.yaml` or `--prometheus *.json` comes as words.
    words = more_files or []
    replies = [word for word in words if not files or word.lower().endswith(".json")]
    folder = out or new_folder("audit")
    result = api.audit(
        [*prometheus, *replies],
        since=since,
        match=match or (),
        files=[*(files or []), *(word for word in words if word not in replies)],
        model=model or (),
        simulate=simulate,
        slo=",".join(slo or []),
        price_per_kwh=price_per_kwh,
        price_per_gpu_hour=price_per_gpu_hour,
        out=folder,
        progress=True,
    )
    if as_json:
        print_json(result)
    else:
        show_audit(result, folder)
