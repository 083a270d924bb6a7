"""Segmentation under natural and made shifts: mIoU on CamVid in filming order, with the network of `camvid_net.py`.

    python -m benchmarks.accuracy.camvid CAMVID_FOLDER WORK

The network is trained and exported into WORK, once. Each row starts from the source model.
"""

import argparse
import csv
from pathlib import Path

import edge_tta
from edge_tta.reports.terminal import aligned

STREAMS = {  # a sequence that training never saw, and a shift
    "day": ("Seq05VD", "clean"),
    "dusk": ("0001TP", "clean"),
    "day, fog": ("Seq05VD", "fog"),
}


def prepare(camvid: Path, work: Path) -> None:
    import torch

    from benchmarks.models import camvid_net as net

    work.mkdir(parents=True, exist_ok=True)
    if not (work / "camvid.pt").exists():
        torch.manual_seed(0)
        torch.save(net.train(camvid, net.EPOCHS).state_dict(), work / "camvid.pt")
    for sequence in (net.DUSK, net.HELD_OUT_DAY):
        with (work / f"{sequence}.csv").open("w", newline="") as file:
            rows = [pair for pair in net.pairs(camvid.resolve()) if pair[0].name.startswith(sequence)]
            csv.writer(file).writerows([("image", "mask"), *rows])
    described = {"size": (net.HEIGHT, net.WIDTH), "mean": net.MEAN, "std": net.STD, "labels": net.LABELS}
    edge_tta.export("benchmarks.models.camvid_net:UNet", work / "camvid.etta", weights=work / "camvid.pt", **described)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("camvid", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    if not (given.work / "camvid.etta").exists():
        prepare(given.camvid, given.work)
    rows = [["mIoU, %", "frozen", *given.methods.split(",")]]
    for title, (sequence, shift) in STREAMS.items():
        frozen, *adapted = edge_tta.evaluate(
            given.work / "camvid.etta",
            given.work / f"{sequence}.csv",
            given.methods,
            shifts=shift,
            threads=given.threads,
        )["methods"]
        cells = [
            "{:.1f} ({:+.1f}; {:+.1f} to {:+.1f})".format(m["score"], m["gain"], *m["gain_interval"]) for m in adapted
        ]
        rows.append([title, f"{frozen['score']:.1f}", *cells])
    print(aligned(rows))


if __name__ == "__main__":
    main()
