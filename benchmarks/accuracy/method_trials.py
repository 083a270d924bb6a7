"""Each published method on real data, beside `frozen` and `norm`, in the setting that it was made for.

    python -m benchmarks.accuracy.method_trials DATA WORK TRIAL [--only TEXT]

TRIAL is imagenet, vit, cifar, correlated, avmnist or cost. DATA holds imagenet/, cifar10/ and avmnist/. Bundles
and weights are made in WORK, once. Each shift is met from the source model; figures are accuracy in percent.
"""

import argparse
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import edge_tta
from edge_tta.evaluation import orders, shifts
from edge_tta.io import sources, tables
from edge_tta_runtime.bundle import Bundle

RESNET, VIT = "timm:resnet18.tv_in1k", "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


class Trials:
    def __init__(self, arguments):
        self.data, self.work, self.only, self.threads = (
            arguments.data,
            arguments.work,
            arguments.only,
            arguments.threads,
        )
        self.work.mkdir(parents=True, exist_ok=True)

    def bundle(self, name, build, **settings):
        path = self.work / f"{name}.etta"
        if not path.exists():
            edge_tta.export(build(), path, **settings)
        return path

    def table(self, rows, conditions, batch=64):
        """`rows` are (title, bundle, method, options); `conditions` map names to (inputs, labels)."""
        print("| method |", " | ".join(conditions), "| mean |\n|---|" + "---|" * (len(conditions) + 1))
        for title, path, method, options in rows:
            if self.only in title:
                scores = [self._score(path, method, options, *stream, batch) for stream in conditions.values()]
                print(
                    f"| {title} |", " | ".join(f"{score:.1f}" for score in [*scores, np.mean(scores)]), "|", flush=True
                )

    def _score(self, path, method, options, inputs, labels, batch):
        with edge_tta.load(path, method, threads=self.threads, **options) as adapter:
            parts = ({name: x[i : i + batch] for name, x in inputs.items()} for i in range(0, len(labels), batch))
            return 100 * (np.concatenate([adapter(part).class_id for part in parts]) == labels).mean()

    def images(self, listing, path):
        """Shuffled, with a fixed seed."""
        info = Bundle(path).info
        dataset = tables.read_dataset(listing, info.labels)
        order = np.random.default_rng(0).permutation(len(dataset.files))
        pixels = np.stack([sources.read_image(dataset.files[index], info.inputs[0]) for index in order])
        return pixels, np.array(dataset.labels)[order]

    @functools.cached_property
    def _imagenet(self):
        """Tested on 1,600 images, and prepared on the others."""
        pixels, labels = self.images(self.data / "imagenet/labels.csv", self.bundle("resnet18", lambda: RESNET))
        source = pixels[1600:], labels[1600:]
        path = self.bundle("resnet18-prepared", lambda: RESNET, trainable="all", prepare="cafa", calibrate=source)
        return path, pixels[:1600], labels[:1600]

    def imagenet(self):
        path, pixels, labels = self._imagenet
        rows = [
            *_plain(path, "frozen", "norm", "tent", "eata"),
            ("eata, backward=selected", path, "eata", {"backward": "selected"}),
            *_plain(path, "surgeon"),
            ("surgeon, layers=all", path, "surgeon", {"layers": "all"}),
            *_plain(path, "sar", "cafa"),
        ]
        self.table(rows, _shifted(pixels, labels, gaussian_noise=4))

    def vit(self):
        path, lifted = self.bundle("vit", lambda: VIT), self.bundle("vit-dpal", lambda: VIT, prepare="dpal-predictor")
        pixels, labels = self.images(self.data / "imagenet/labels.csv", path)
        rows = [
            *_plain(path, "frozen", "tent", "sar"),
            ("frozen, with shift tokens", lifted, "frozen", {}),
            ("dpal", lifted, "dpal", {}),
            ("dpal, predictor", lifted, "dpal", {"predictor": True}),
        ]
        self.table(rows, _shifted(pixels[:1600], labels[:1600], defocus_blur=3))

    def cost(self):
        """Time through the API and `edge-tta run`, and the latter's peak, with no ceiling and with a tight one."""
        path, pixels, labels = self._imagenet
        images = _shifted(pixels[:192], None, gaussian_noise=3)["gaussian_noise 3"][0]
        few = self.bundle("resnet18-swr", lambda: RESNET, prepare="swr-nsp", calibrate=(pixels[-64:], labels[-64:]))
        vit = self.bundle("vit-dpal", lambda: VIT, prepare="dpal-predictor")
        (tokens, _, qmf), pairs, *_ = self._avmnist
        rows = [
            *_plain(path, "frozen", "auto", "norm", "tent", "eata"),
            ("eata, backward=selected", path, "eata", {"backward": "selected"}),
            *_plain(path, "surgeon"),
            ("surgeon, layers=all", path, "surgeon", {"layers": "all"}),
            *_plain(path, "sar", "rotta", "cafa"),
            *_plain(few, "swr-nsp"),
            *[(f"{method} (ViT-Tiny)", vit, method, {}) for method in ("frozen", "sar", "dpal")],
            *[(f"{method} (AV-MNIST)", bundle, method, {}) for method, bundle in (("2ltta", tokens), ("qmf", qmf))],
        ]
        print("| method | API ms | run ms | peak MiB | in 256 MiB: ms | peak MiB | plan |\n" + "|---" * 7 + "|")
        for title, bundle, method, options in rows:
            if self.only in title:
                inputs = pairs if "MNIST" in title else images
                with edge_tta.load(bundle, method, threads=self.threads, **options) as adapter:
                    for frame in zip(*inputs.values(), strict=True):
                        adapter(dict(zip(inputs, frame, strict=True)))
                    api = 1000 / adapter.report()["frames_per_second"]
                for name, frames in inputs.items():
                    np.save(self.work / f"{name}.npy", frames)
                words = [bundle, *(f"--input={name}={self.work / name}.npy" for name in inputs), f"--method={method}"]
                words += [f"--set={key}={value}" for key, value in options.items()]
                (free, _), (tight, plan) = self._run(*words), self._run(*words, "--memory=256MiB")
                print(f"| {title} | {api:.3g} | {free} | {tight} | {plan} |", flush=True)

    def _run(self, *words):
        report = self.work / "run.json"
        command = [sys.executable, "-m", "edge_tta", "run", *words, "--report", report, "--quiet"]
        subprocess.run(
            command + [f"--threads={self.threads}"] * bool(self.threads), stdout=subprocess.DEVNULL, check=True
        )
        found = json.loads(report.read_text())
        return f"{1000 / found['frames_per_second']:.3g} | {found['peak_bytes'] / 2**20:.0f}", found["plan"]["summary"]

    @functools.cached_property
    def _cifar(self):
        """Prepared on one half of the images, and tested on the other."""
        from benchmarks.models import cifar_net

        settings = {"size": 32, "mean": cifar_net.MEAN, "std": cifar_net.STD, "labels": cifar_net.LABELS}
        build, settings["weights"] = cifar_net.ResNet20, self.data / "cifar10/resnet20.safetensors"
        pixels, labels = self.images(self.data / "cifar10/test", self.bundle("resnet20", build, **settings))
        source = pixels[:5000], labels[:5000]
        path = self.bundle("resnet20-prepared", build, prepare=["cafa", "swr-nsp"], calibrate=source, **settings)
        return path, pixels[5000:], labels[5000:]

    def cifar(self):
        path, pixels, labels = self._cifar
        rows = [
            *_plain(path, "frozen", "norm"),
            *[(f"{method}, optimizer=adam", path, method, {"optimizer": "adam"}) for method in ("tent", "eata")],
            *_plain(path, "surgeon", "cafa"),
            *[(f"cafa, covariance={form}", path, "cafa", {"covariance": form}) for form in ("pooled", "diagonal")],
            *_plain(path, "swr-nsp"),
        ]
        self.table(rows, _shifted(pixels, labels, gaussian_noise=1, fog=3, contrast=3))

    def correlated(self):
        path, pixels, labels = self._cifar
        order = [
            shot.item for shot in orders.ORDERS["dirichlet"](np.arange(5000), labels, 5000, np.random.default_rng(0))
        ]
        rows = [*_plain(path, "frozen", "norm"), ("tent, optimizer=adam", path, "tent", {"optimizer": "adam"})]
        self.table(
            [*rows, *_plain(path, "rotta")], _shifted(pixels[order], labels[order], gaussian_noise=1, fog=3, contrast=3)
        )

    @functools.cached_property
    def _avmnist(self):
        from benchmarks.models import avmnist_net

        data, rng = np.load(self.data / "avmnist/avmnist.npz"), np.random.default_rng(0)
        train, test = ~data["is_test"], np.flatnonzero(data["is_test"])
        inputs = {"image": {"size": 28, "mean": avmnist_net.MEAN, "std": avmnist_net.STD}, "audio": (1, 32, 32)}
        bundles = [
            self.bundle(
                f"avmnist-{kind}",
                functools.partial(
                    avmnist_net.trained, kind, *(data[key][train] for key in ("image", "audio", "label"))
                ),
                inputs=inputs,
                prepare="2ltta",
            )
            for kind in ("tokens", "late", "qmf")
        ]
        order = np.concatenate([rng.permutation(test) for _ in range(10)])  # ten laps of 300 pairs, with fresh noise
        image, sound, labels = data["image"][order][..., None], data["audio"][order], data["label"][order]
        clean = {"image": image, "audio": avmnist_net.spectrogram(sound)}
        noisy_sound = avmnist_net.spectrogram(sound + rng.normal(0, 300, sound.shape))
        return bundles, clean, noisy_sound, labels

    def avmnist(self):
        (tokens, late, qmf), clean, noisy_sound, labels = self._avmnist
        conditions = {"clean": (clean, labels)}
        for name, (shifted, _) in _shifted(clean["image"], labels, gaussian_noise=5, contrast=3, fog=3).items():
            conditions[f"image: {name}"] = {**clean, **shifted}, labels
        self.table(_plain(tokens, "frozen", "norm", "tent", "2ltta"), conditions)
        noisy = {"audio: noise": ({**clean, "audio": noisy_sound}, labels)}
        self.table([*_plain(tokens, "frozen", "tent"), ("2ltta", tokens, "2ltta", {"corrupted": "audio"})], noisy)
        rows = [
            ("fixed weights, trained with them", late, "frozen", {}),
            ("qmf, on those heads", late, "qmf", {}),
            ("fixed weights, trained for qmf", qmf, "frozen", {}),
            ("qmf", qmf, "qmf", {}),
        ]
        self.table(rows, {**conditions, **noisy, "no image": ({"audio": clean["audio"]}, labels)})


def _plain(path, *methods):
    return [(method, path, method, {}) for method in methods]


def _shifted(pixels, labels, **severities):
    return {
        f"{name} {severity}": (
            {"image": np.stack([shifts.apply(name, x, severity, i) for i, x in enumerate(pixels)])},
            labels,
        )
        for name, severity in severities.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("trial", choices=["imagenet", "vit", "cifar", "correlated", "avmnist", "cost"])
    parser.add_argument("--only", default="", help="run only the rows whose title contains this")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    getattr(Trials(arguments), arguments.trial)()
