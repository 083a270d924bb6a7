"""What each rule of rehearsal is worth, with an interval.

    python -m benchmarks.accuracy.ablation DATA CACHE RUNS.jsonl MODEL.etta... --clips highway --shifts night,fog
        --changes averaging=0 collages=0 [--pairs 3]

One seed moves a result by as much as most rules do, and a run takes half a minute. So every run tries all the changes:
a random half of them is made, and its twin makes the other half. Least squares on the twins' differences then gives
each change's effect, averaged over the others. Runs are added to RUNS.jsonl, and all that it holds are summed up.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np

from .fixed_view import SCORED, VISITS, Trial


def measured(trial, shift, changes):
    """The points gained over the frozen model, on the view and on its guests."""
    cases = {"view": (shift, "sudden", SCORED)} | (
        {"guests": (shift, "sudden", VISITS, True)} if trial.has_guests else {}
    )
    with trial.taught(shift, "sudden", changes) as adapter:
        return {name: trial.marks(adapter, *case)[0] - trial.frozen_marks(*case)[0] for name, case in cases.items()}


def summarise(pairs):
    changes = sorted({change for pair in pairs for side in pair["changes"] for change in side})
    design = np.array(
        [[(each in one) - (each in other) for each in changes] for one, other in (p["changes"] for p in pairs)]
    )
    print(f"The effect of each change, and its 95% interval, from {2 * len(pairs)} runs")
    if len(pairs) <= len(changes):
        return
    columns = {}
    for name in pairs[0]["figures"][0]:
        gaps = np.array([pair["figures"][0][name] - pair["figures"][1][name] for pair in pairs])
        effects = np.linalg.lstsq(design, gaps)[0]
        variance = np.square(gaps - design @ effects).sum() / (len(pairs) - len(changes))
        columns[name] = effects, 2 * np.sqrt(variance * np.linalg.pinv(design.T @ design).diagonal())
    for place, change in enumerate(changes):
        cells = (f"{name} {effects[place]:+.1f} ±{errors[place]:.1f}" for name, (effects, errors) in columns.items())
        print(f"{change:28}", *cells, sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "cache", "runs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--clips", default="pets,highway")
    parser.add_argument("--shifts", default="night,fog,smear,rain,defocus,infrared")
    parser.add_argument("--changes", nargs="+", default=[], metavar="KEY=VALUE", help="to fields of auto's Config")
    parser.add_argument("--pairs", type=int, default=3, help="of runs, for each model, clip and shift")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(given.seed)
    for _, bundle, clip in itertools.product(range(given.pairs), given.bundles, given.clips.split(",")):
        trial = Trial(given.data, given.cache, bundle, clip, is_quick=True)
        for shift in given.shifts.split(","):
            trial.seed, is_made = int(rng.integers(2**31)), rng.random(len(given.changes)) < 0.5
            sides = [list(itertools.compress(given.changes, is_made == side)) for side in (True, False)]
            pair = {"case": [bundle.stem, clip, shift], "changes": sides}
            pair["figures"] = [measured(trial, shift, side) for side in sides]
            with given.runs.open("a") as file:
                print(json.dumps(pair), file=file)
    summarise([json.loads(line) for line in given.runs.read_text().splitlines()])


if __name__ == "__main__":
    main()
