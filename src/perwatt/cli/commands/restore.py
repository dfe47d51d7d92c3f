import typer

from perwatt.cli.options import Json, print_json


def restore(as_json: Json = False) -> None:
    """Undo what a killed run left behind.

    It ends leftover engines and containers, and puts power limits and clock locks back.
    """
    from perwatt.records.bench_result import FORMAT
    from perwatt.report.terminal import say
    from perwatt.rigs.restore import restore_machine

    restored = restore_machine()
    if as_json:
        print_json({"format": FORMAT, "done": restored.done, "failed": restored.failed})
    else:
        nothing = "Nothing was left behind. Any perwatt that is still running undoes its own changes when it ends."
        for sentence in [*restored.done, *restored.failed] or [nothing]:
            say(sentence)
    raise typer.Exit(1 if restored.failed else 0)
