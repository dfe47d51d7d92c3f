from pathlib import Path
from typing import Annotated, Literal

import typer

from perwatt.cli.engine_command import TakesEngineCommand, engine_command

Command = TakesEngineCommand


def pace(
    context: typer.Context,
    tpot: Annotated[str, typer.Argument(metavar="TIME", help="A token's time, such as 25ms: at most 1s.")],
    fixed: Annotated[bool, typer.Option("--fixed", help="Ignore the pace that a request asks for.")] = False,
    unstreamed: Annotated[
        bool, typer.Option("--unstreamed", help="Also pace unstreamed replies, and requests that offer tools.")
    ] = False,
    control: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that changes the pace while the server runs.")
    ] = None,
    kind: Annotated[
        Literal["vllm", "sglang"] | None, typer.Option(help="Say which engine a script of yours starts.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the paced command, and start nothing.")] = False,
) -> None:
    """Run a vLLM or SGLang server at a set pace, for less energy.

    perwatt pace 25ms -- vllm serve MODEL

    A lightly loaded server then makes fewer and fuller steps, and the GPU rests between them. It needs no root. Replies
    take longer to finish. With a TIME of 0, only the requests that ask for a pace are slowed.
    """
    from perwatt.engines.paced_server import become, paced_command, shown
    from perwatt.wording.phrases import printable

    command, warning = paced_command(
        engine_command(context), tpot, kind, fixed=fixed, unstreamed=unstreamed, control=control
    )
    if warning:
        typer.echo(printable(warning), err=True)
    if dry_run:
        typer.echo(shown(command))
    else:
        become(command)
