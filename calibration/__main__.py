"""python -m calibration fit FOLDER     rewrite the profiles' coefficients
python -m calibration test FOLDER    print the errors on data left out of the fit, and with --plot draw them
python -m calibration h200 FOLDER    the same for the H200's runs
python -m calibration levers FOLDER  the errors on lower precision and on speculation

FOLDER holds the tables that docs/figures.md lists.
"""

import argparse
import re
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from statistics import median

import yaml
from msgspec.structs import asdict, replace

from calibration.fit import FREE, fit_gpu
from calibration.h200 import fit_h200, fit_steps, read_runs, simulated
from calibration.holdout import Result, changes_by, gain_error, leave_out, median_and_worst, replay, run_point
from calibration.levers import test_levers
from calibration.measurements import Point, read_points
from perwatt.hardware.gpus import FOLDER, Coefficients, find_profile

NAMES = {"tokens_per_s": "tokens/s", "joules": "J/token", "step_s": "TPOT", "watts": "power"}


def write_profiles(points: list[Point], folder: Path) -> None:
    base = fit_gpu("h100-sxm", points, Coefficients())[0].fit
    for name in FREE:
        gpu, unknowns = fit_gpu(name, points, Coefficients() if name == "h100-sxm" else base)
        _write(name, gpu.fit, None if name == "h100-sxm" else base)
        sources = {point.source for point in points if point.gpu == name}
        print(name, *(f"{s}: {key} {value:.3g}" for (s, key), value in unknowns.items() if s in sources), sep="\n  ")
    _write("h200", fit_h200(read_runs(folder), base).fit, base)


def _write(name: str, fit: Coefficients, like: Coefficients | None) -> None:
    """A profile that is `like` another holds only what its own data told."""
    own = {key: float(f"{value:.4g}") for key, value in asdict(fit).items() if not like or value != getattr(like, key)}
    path = FOLDER / f"{name}.yaml"
    sheet = path.read_text().partition("\nfit:")[0].rstrip()
    path.write_text(f"{sheet}\n{yaml.safe_dump({'fit': own}, sort_keys=False)}")


def test_profiles(points: list[Point], folder: Path, plot: Path | None) -> None:
    def chosen(gpu: str, source: str = "") -> list[Point]:
        return [point for point in points if point.gpu == gpu and point.source.startswith(source)]

    def by_cap(point: Point) -> object:
        return point.power_limit_w or 700  # rows without a cap ran at the default one, and leave with it

    by_shape = attrgetter("family")
    guess, base = Coefficients(), fit_gpu("h100-sxm", points, Coefficients())[0].fit
    served = chosen("h100-sxm", "ml.energy")
    tests = {
        "H100 SXM caps": (chosen("h100-sxm", "cap sweep"), by_cap, guess),
        "H100 PCIe caps": (chosen("h100-pcie"), by_cap, base),
        "H100 dense models": ([point for point in served if not point.model.experts], by_shape, guess),
        "H100 MoE models": ([point for point in served if point.model.experts], by_shape, guess),
        "B200 dense models": ([point for point in chosen("b200") if not point.model.experts], by_shape, base),
        "B200 MoE models": ([point for point in chosen("b200") if point.model.experts], by_shape, base),
        "A100 models": (chosen("a100", "ml.energy"), by_shape, base),
        "GB10 models": ([point for point in chosen("gb10") if not point.unseen], by_shape, base),
    }
    results = {}
    for title, (tested, fold, start) in tests.items():
        results[title] = list(leave_out(tested, points, fold, start))
        _report(title, results[title])
    gb10, unknowns = fit_gpu("gb10", points, base)
    _report("GB10 models that no fit sees", [Result(p, run_point(p, gb10, unknowns)) for p in points if p.unseen])
    borrowed = replace(find_profile("h100-pcie"), fit=base)
    swept = {title: some for title, some in results.items() if title.endswith("caps")}
    swept["H100 PCIe caps, on the SXM's fit"] = [Result(p, run_point(p, borrowed, {})) for p in chosen("h100-pcie")]
    for title, some in swept.items():
        print(f"{title}: gain_error {gain_error(changes_by('power_limit_w', some)):.2f}")
    batches = changes_by(
        "streams", [result for title in tests if re.match("(H1|B2)00.*models", title) for result in results[title]]
    )
    print(f"Batch sizes on H100 and B200: gain_error {gain_error(batches):.2f}")
    latencies = replay(folder, fit_gpu("rtx-4090", points, base)[0])
    for name, pairs in latencies.items():
        measured, predicted = map(median, zip(*pairs, strict=True))
        each = median(abs(ours / theirs - 1) for theirs, ours in pairs)
        print(f"RTX 4090 replay, median {name}: {predicted:.1f} s against {measured:.1f} s measured", end="")
        print(f" ({predicted / measured - 1:+.1%}); median error of a request {each:.1%}")
    if plot:
        from calibration.plot import draw

        draw(results, latencies, plot)


def test_h200(points: list[Point], folder: Path) -> None:
    """A paced run's saving is under the fit that left that run out, whose unpaced twin is simulated again."""
    runs, base = read_runs(folder), fit_gpu("h100-sxm", points, Coefficients())[0].fit
    by_name, errors, changes = {run.name: run for run in runs}, defaultdict(list), []
    near = fit_steps(runs, base).fit
    for run in runs:
        gpu = fit_h200([other for other in runs if other is not run], base, near)
        ours = simulated(run, gpu)
        for figure, value in ours.items():
            errors["dense" if run.dense else "MoE", figure].append(value / run[figure] - 1)
        line = ", ".join(f"{figure} {value / run[figure] - 1:+.1%}" for figure, value in ours.items())
        if run["pace_ms"]:
            twin, power = by_name[run.unpaced_name], "mean_power_w"
            changes.append((run[power] / twin[power], ours[power] / simulated(twin, gpu)[power]))
            line += f"; saves {1 - changes[-1][1]:.1%} against {1 - changes[-1][0]:.1%} measured"
        print(f"    {run.name}: {line}", flush=True)
    for (kind, figure), some in errors.items():
        print(f"H200 {kind}, {len(some)} runs, {figure}: {median_and_worst(some)}")
    print(f"H200 paces: gain_error {gain_error(changes):.2f}")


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
    parser.add_argument("action", choices=["fit", "test", "h200", "levers"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path, help="a PNG file to draw; needs matplotlib")
    args = parser.parse_args()
    try:
        points = read_points(args.folder)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing.")
    if args.action == "fit":
        write_profiles(points, args.folder)
    elif args.action == "levers":
        test_levers(args.folder)
    elif args.action == "h200":
        test_h200(points, args.folder)
    else:
        test_profiles(points, args.folder, args.plot)


if __name__ == "__main__":
    main()
