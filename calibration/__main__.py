"""python -m calibration fit FOLDER     rewrite the profiles' coefficients
python -m calibration test FOLDER    print the errors on data left out of the fit, and with --plot draw them

FOLDER holds the public tables that docs/simulator.md lists.
"""

import argparse
from operator import attrgetter
from pathlib import Path
from statistics import median

import yaml
from msgspec.structs import asdict

from calibration.fit import FREE, fit_card
from calibration.holdout import Result, leave_out, median_and_worst, replay
from calibration.measurements import Point, read_points
from perwatt.hardware.cards import FOLDER, Coefficients

NAMES = {"tokens_per_s": "tokens/s", "joules": "J/token", "step_s": "TPOT", "watts": "power"}


def write_profiles(points: list[Point]) -> None:
    base = None
    for name in FREE:
        card, unknowns = fit_card(name, points, base or Coefficients())
        path = FOLDER / f"{name}.yaml"
        sheet = path.read_text().partition("\nfit:")[0].rstrip()
        # The others are `like` the first, and hold only what their own data told.
        fit = {key: float(f"{value:.4g}") for key, value in asdict(card.fit).items() if not base or key in FREE[name]}
        base = base or card.fit
        path.write_text(f"{sheet}\n{yaml.safe_dump({'fit': fit}, sort_keys=False)}")
        sources = {point.source for point in points if point.card == name}
        print(name, *(f"{s}: {key} {value:.3g}" for (s, key), value in unknowns.items() if s in sources), sep="\n  ")


def test_profiles(points: list[Point], folder: Path, plot: Path | None) -> None:
    def chosen(card: str, source: str = "") -> list[Point]:
        return [point for point in points if point.card == card and point.source.startswith(source)]

    def by_cap(point: Point) -> object:
        return point.power_limit_w or 700  # rows without a cap ran at the default one, and leave with it

    by_shape = attrgetter("family")
    guess, base = Coefficients(), fit_card("h100-sxm", points, Coefficients())[0].fit
    served = chosen("h100-sxm", "ml.energy")
    tests = {
        "H100 SXM caps": (chosen("h100-sxm", "cap sweep"), by_cap, guess),
        "H100 PCIe caps": (chosen("h100-pcie"), by_cap, base),
        "H100 dense models": ([point for point in served if not point.model.experts], by_shape, guess),
        "H100 MoE models": ([point for point in served if point.model.experts], by_shape, guess),
        "A100 models": (chosen("a100", "ml.energy"), by_shape, base),
        "GB10 models": (chosen("gb10"), by_shape, base),
    }
    results = {}
    for title, (tested, fold, start) in tests.items():
        results[title] = list(leave_out(tested, points, fold, start))
        _report(title, results[title])
    latencies = replay(folder, fit_card("rtx-4090", points, base)[0])
    for name, pairs in latencies.items():
        measured, predicted = map(median, zip(*pairs, strict=True))
        each = median(abs(ours / theirs - 1) for theirs, ours in pairs)
        print(f"RTX 4090 replay, median {name}: {predicted:.1f} s against {measured:.1f} s measured", end="")
        print(f" ({predicted / measured - 1:+.1%}); median error of a request {each:.1%}")
    if plot:
        from calibration.plot import draw

        draw(results, latencies, plot)


def _report(title: str, results: list[Result]) -> None:
    figures = NAMES if title.startswith("GB10") else ("tokens_per_s", "joules")

    def errors(some: list[Result]) -> str:
        return ", ".join(f"{NAMES[f]} {median_and_worst([result.error(f) for result in some])}" for f in figures)

    print(f"{title}, {len(results)} rows: {errors(results)}", flush=True)
    groups: dict[str, list[Result]] = {}
    for result in results:
        limit_w = result.point.power_limit_w
        groups.setdefault(f"{limit_w:.0f} W" if limit_w else result.point.model.name, []).append(result)
    for name, some in groups.items():
        print(f"    {name}: {errors(some)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m calibration", usage=__doc__)
    parser.add_argument("action", choices=["fit", "test"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path, help="a PNG file to draw; needs matplotlib")
    args = parser.parse_args()
    try:
        points = read_points(args.folder)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing.")
    if args.action == "fit":
        write_profiles(points)
    else:
        test_profiles(points, args.folder, args.plot)


if __name__ == "__main__":
    main()
