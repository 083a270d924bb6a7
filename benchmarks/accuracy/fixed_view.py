"""What `auto` wins back on a fixed view, 300 frames after a simulated shift has set in.

    python -m benchmarks.accuracy.fixed_view DATA CACHE MODEL.etta --clips pets,highway --shifts night,fog
        [--stories sudden,nudged] [--set collages=0] [--clear-classes 3]

Each row has a new adapter, which sees 360 clear frames and 300 shifted ones, one at a time. Then 48 more are scored.
`pets` is scored on its labelled people, `jig` on its parts' classes, and the rest on the frozen model's answers for the
same frames with no shift. Guests are VOC photographs laid into the view, scored on kinds that it never showed: first by
their own labels, and then by the frozen model's clear answers.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import edge_tta
from benchmarks.accuracy.adaptation import configured
from benchmarks.accuracy.footage import CLIPS, GUESTS, SHIFTED, STAY, Footage, kept
from edge_tta.evaluation import box_labels, scores
from edge_tta.evaluation.box_labels import voc
from edge_tta.evaluation.box_labels.boxes import COUNTED, Truth

LEARNING = [min(index, 2 * SHIFTED - 2 - index) for index in range(300)]  # forwards, and then part of the way back
SCORED = list(range(SHIFTED - 4, 47, -4))
VISITS = list(range(SHIFTED + STAY - 1, SHIFTED + STAY * GUESTS, STAY))
RESAMPLES = 200
RESIDENTS = ("person", "car", "truck")
STORIES = {
    "sudden": "the shift sets in at once",
    "gradual": "it fades in over 480 frames, and 120 more pass",
    "dawn": "the run starts under the shift, before the view was ever clear",
    "restart": "a new process resumes from a state without frames, and is scored at once",
    "nudged": "the camera turns by 3% of the picture as the shift sets in",
    "shaking": "it shakes by up to 0.6% of the picture throughout",
    "sparse": "it sees one frame in five",
}


def moved(frame, story, index, is_later):
    if story == "shaking":
        step = np.random.default_rng(index).uniform(-0.006, 0.006, 2)
    else:
        step = np.array([0.01, 0.03]) * (story == "nudged" and is_later)
    for axis, pixels in enumerate(np.rint(step * frame.shape[1]).astype(int)):
        frame = frame.take(np.arange(frame.shape[axis]) - pixels, axis, mode="clip") if pixels else frame
    return np.asarray(frame)


class Trial:
    """One model on one clip."""

    def __init__(self, data, cache, bundle, clip, seed=0, is_quick=False, clear_classes=None):
        self.footage, self.bundle = Footage(data, cache, clip), bundle
        self.seed, self.is_quick, self.clear_classes = seed, is_quick, clear_classes
        self.frozen = edge_tta.load(bundle, "frozen", threads=1)
        self.score, self.labels = scores.of(self.frozen.task), self.frozen.info.labels
        self.score.labelled = False  # so that each box counts alike
        self.column = len(self.score.measures) - 1  # AP50, for boxes
        self.has_guests = self.frozen.info.task == "detect"
        self._truths, self._morning = {}, cache / f"{os.getpid()}.state"
        self._morning.unlink(missing_ok=True)

    def clear(self, story):
        frames = self.footage.clear()
        if self.clear_classes:
            classes = [self.labels.index(file.parent.name) for file in self.footage.parts(False)]
            frames = np.resize(frames[np.array(classes) < self.clear_classes], frames.shape)
        return (moved(frame, story, index, False) for index, frame in enumerate(frames))

    def later(self, shift, story, indices):
        frames = self.footage.later(shift)
        return (moved(frames[index], story, index, True) for index in indices)

    def _guests_labels(self, index):
        parts = []
        for guest, file, left, top in self.footage.guests((index - SHIFTED) // STAY):
            labels = voc.read([file.parents[1] / "Annotations" / f"{file.stem}.xml"], file.parent).labels
            (truth,) = box_labels.numbered(labels, self.labels, (), file)
            parts.append((truth.boxes * guest.width / labels[0].size[0] + (left, top) * 2, *truth[1:3]))
        return Truth(*map(np.concatenate, zip(*parts, strict=True)))

    def _truth(self, index, result, story, labelled):
        if self.footage.name == "jig":
            return self.labels.index(self.footage.parts(True)[index].parent.name)
        truth = self.score.stand_in(result)
        if index >= SHIFTED:
            truth = self._guests_labels(index) if labelled else truth
            strangers = ~np.isin(truth.class_ids, [self.labels.index(name) for name in RESIDENTS])
            return Truth(*(part[strangers] for part in truth[:3]))
        if self.footage.name != "pets" or result.boxes is None:
            return truth
        table = np.loadtxt(self.footage.data / "detection/pets/gt.txt", delimiter=",")
        boxes = table[table[:, 0] == CLIPS["pets"].shifted + index + 1, 2:6] * (640 / 768)
        boxes[:, :2] += (19, 6) if story == "nudged" else 0
        boxes[:, 2:] += boxes[:, :2]
        return Truth(boxes, np.zeros(len(boxes), int), np.full(len(boxes), COUNTED))

    def marks(self, adapter, shift, story, indices, labelled=False):
        """The score, and then its resamples. Blocks of four scored frames are drawn together."""
        for index in indices:
            if (index, story, labelled) not in self._truths:
                result = self.frozen(next(self.later(None, story, [index])))
                self._truths[index, story, labelled] = self._truth(index, result, story, labelled)
        results = zip(indices, map(adapter, self.later(shift, story, indices)), strict=True)
        tallies = [self.score.tally(result, self._truths[index, story, labelled]) for index, result in results]
        units = np.arange(len(indices)) // (4 if indices is SCORED and self.footage.name != "jig" else 1)
        weights = np.random.default_rng(0).exponential(size=(RESAMPLES, len(indices)))[:, units]
        return self.score.pooled(tallies)(np.vstack([np.ones(len(units)), weights]))[:, self.column]

    def frozen_marks(self, shift, story, indices, labelled=False):
        story = story if story in ("nudged", "shaking") else "sudden"
        name = f"{self.bundle.stem}-{self.footage.name}-{shift}-{story}-{indices[0]}" + "-labelled" * labelled
        return kept(
            self.footage.cache / f"{name}.npy", lambda: self.marks(self.frozen, shift, story, indices, labelled)
        )

    def taught(self, shift, story, changes):
        """An adapter that has lived through the story, with these `changes` to its config."""
        adapter = edge_tta.load(self.bundle, configured(",".join(changes)), threads=1, seed=self.seed)
        stride = 5 if story == "sparse" else 1
        before = [*self.later(shift, story, range(150))] if story == "dawn" else []
        if story == "sudden" and self._morning.exists():
            adapter.load_state(self._morning)
        else:
            for frame in [*before, *self.clear(story)][::stride]:
                adapter(frame)
            if story == "sudden":
                adapter.save_state(self._morning, frames=True)
        indices = (LEARNING[:SHIFTED] + LEARNING[:SHIFTED][::-1]) * (story == "gradual")
        for step, index in enumerate(indices):
            clear, shifted = (next(self.later(each, story, [index])) for each in (None, shift))
            adapter((clear + (shifted - clear.astype(np.float32)) * (step / len(indices)) + 0.5).astype(np.uint8))
        for frame in self.later(shift, story, LEARNING[: 120 if indices else None : stride]):
            adapter(frame)
            if adapter.history.event_counts["rehearsal"] and story == "sudden" and self.is_quick:
                break
        return adapter

    def row(self, shift, story, changes):
        start = time.process_time()
        adapter = self.taught(shift, story, changes)
        report = adapter.report()
        if story == "restart":
            adapter.save_state(state := self.footage.cache / "restart.state")
            adapter.reset()
            adapter.load_state(state)
            state.unlink()
        clear, frozen = (self.frozen_marks(each, story, SCORED) for each in (None, shift))
        own = self.marks(adapter, shift, story, SCORED)
        cells = [
            f"{clear[0]:.0f}",
            f"{frozen[0]:.1f}",
            gain(own, frozen),
            f"{(own - frozen)[0] / (clear - frozen)[0]:.0%}",
        ]
        for labelled in (True, False) * self.has_guests:
            guests = self.frozen_marks(shift, story, VISITS, labelled)
            cells += [f"guests {guests[0]:.1f}", gain(self.marks(adapter, shift, story, VISITS, labelled), guests)]
        back = sum(adapter(frame).adapted for frame, _ in zip(self.clear(story), range(25), strict=False))
        notes = [f"{event['frame']} {event['kind']}" for event in report["events"]]
        notes += [f"{value:.2f}" for key, value in report["gauges"].items() if key.startswith("rehearsal")]
        notes += [f"{report['updates']} steps", f"{back} late", f"{time.process_time() - start:.0f} s"]
        print(f"{self.footage.name:8} {shift:9} {story:8}", *cells, ", ".join(notes), sep=" | ", flush=True)
        adapter.close()
        return (own - frozen) / (clear - frozen)[0] if (clear - frozen)[0] >= 10 else None


def gain(own, frozen):
    return "{:.1f} ({:+.1f} to {:+.1f})".format(own[0], *np.nanpercentile((own - frozen)[1:], (2.5, 97.5)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "cache", "bundle"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--clips", default="pets,highway", help=", ".join([*CLIPS, "jig"]))
    parser.add_argument("--shifts", default="night,fog,smear", help="of eval's camera, or of footage.FILTERS")
    parser.add_argument(
        "--stories", default="sudden", help="\n".join(map(": ".join, STORIES.items())).replace("%", "%%")
    )
    parser.add_argument("--set", action="append", default=[], help="a field of auto's Config, for an ablation")
    parser.add_argument("--clear-classes", type=int, help="the jig shows only so many classes while it is clear")
    parser.add_argument("--quick", action="store_true", help="score as soon as a course has ended")
    parser.add_argument("--seed", type=int, default=0, help="of the lessons")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    print("clip, shift, story | clear | frozen | auto (95% interval of its gain) | won back | guests | notes")
    for name in given.clips.split(","):
        trial = Trial(given.data, given.cache, given.bundle, name, given.seed, given.quick, given.clear_classes)
        rows = [
            trial.row(shift, story, given.set)
            for shift in given.shifts.split(",")
            for story in given.stories.split(",")
        ]
        if shares := [row for row in rows if row is not None]:
            mean = np.mean(shares, axis=0)
            low, high = np.nanpercentile(mean[1:], (2.5, 97.5))
            print(f"{name}: {mean[0]:.0%} ({low:.0%} to {high:.0%}) won back, of {len(shares)} losses of 10 or more")


if __name__ == "__main__":
    main()
