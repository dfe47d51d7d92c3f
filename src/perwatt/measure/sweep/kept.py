"""A sweep's runs. Each is written as soon as it ends, so that a sweep that was stopped can resume."""

from pathlib import Path

from perwatt.host.files import read_json, write_json
from perwatt.host.signals import uninterrupted
from perwatt.records.errors import InputError
from perwatt.records.run import Run
from perwatt.results.runs import run_if_kept

RATES = "journal/rates.json"  # in the order measured. It exists only while the sweep is unfinished.
GUESS = "runs/guess.json.gz"


def check_unfinished(folder: Path) -> None:
    if (folder / "result.json").exists() and not (folder / RATES).exists():
        raise InputError(f"{folder} already holds result.json, and nothing is overwritten. Choose another --out.")


class KeptRuns:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rates = read_json(folder / RATES, list[float]) if (folder / RATES).exists() else []
        self.guess = run_if_kept(folder, GUESS)  # the closed loop that the search for the capacity starts from
        self.by_rate = {rate: run for rate in self._rates if (run := run_if_kept(folder, self.file(rate)))}

    def file(self, rate: float) -> str:
        return f"runs/{self._rates.index(rate) + 1:03}.json.gz"

    def add(self, rate: float, run: Run) -> None:
        with uninterrupted():
            self._rates += [] if rate in self._rates else [rate]
            write_json(self._folder / self.file(rate), run)
            write_json(self._folder / RATES, self._rates)
            self.by_rate[rate] = run

    def add_guess(self, run: Run) -> None:
        write_json(self._folder / GUESS, run)
        self.guess = run

    def finish(self) -> None:
        for name in (RATES, GUESS):
            (self._folder / name).unlink(missing_ok=True)
