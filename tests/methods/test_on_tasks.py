"""Each published method either runs on a task, or refuses it by name."""

import numpy as np
import pytest
from onnx import numpy_helper

import detectors
import edge_tta
import graphs
from edge_tta import methods
from edge_tta.methods.batched import Descent

FRAMES = np.stack([detectors.scene(index)[0] for index in range(8)])
SUITED = {"detect": ("norm", "tent", "eata", "surgeon"), "regress": ("norm",)}
SUITED["multilabel"] = SUITED["detect"]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    found = {"detect": detectors.bundle(folder, calibrate=FRAMES)}
    net = graphs.folded()
    head = next(tensor for tensor in net.graph.initializer if tensor.name == "head")
    head.CopyFrom(numpy_helper.from_array(40 * numpy_helper.to_array(head), "head"))  # sure enough for EATA's filter
    for task in ("multilabel", "regress"):
        found[task], source = folder / f"{task}.etta", graphs.saved(net, folder / "net.onnx")
        edge_tta.export(source, found[task], task=task, calibrate=FRAMES, **graphs.PIXELS)
    return found


@pytest.mark.parametrize("task", SUITED)
@pytest.mark.parametrize("method", [name for name in methods.NAMES if name not in ("auto", "frozen")])
def test_a_method_runs_or_refuses(bundles, task, method):
    if method not in SUITED[task]:
        with pytest.raises(edge_tta.InputError, match=f"{method}.* no meaning"):
            edge_tta.load(bundles[task], method)
        return
    options = {"margin": 1} if (task, method) == ("multilabel", "eata") else {}
    with edge_tta.load(bundles[task], method, batch_size=8, compare=True, **options) as adapter:
        adapter(FRAMES // 2 + 60 if task != "detect" else FRAMES)
        after = adapter(FRAMES[0])
        assert after.adapted and np.abs(after.logits - after.frozen.logits).max() > 0
        if method in ("tent", "surgeon") or (task, method) == ("detect", "eata"):
            assert adapter.report()["updates"] == 1


def test_tent_lowers_the_entropy_of_a_folded_detectors_boxes_and_leaves_its_statistics_alone(tmp_path):
    faint = (FRAMES * 0.85 + 18).astype(np.uint8)
    with edge_tta.load(detectors.bundle(tmp_path), "tent", batch_size=8, lr=1e-3, optimizer="adam") as adapter:
        entropies = []
        for _ in range(4):
            prediction = adapter.task.prediction(adapter(faint).logits)
            entropies.append(prediction.entropy[prediction.counted].mean())
        assert entropies[-1] < entropies[0]
        np.testing.assert_allclose(adapter.method.statistics, adapter.method.engine.source_statistics)
        adapter(np.full_like(FRAMES, 120))  # with no box, there is nothing to learn from
        assert adapter.report()["updates"] == 4
    with pytest.raises(edge_tta.InputError, match="--calibrate"):
        edge_tta.load(tmp_path / "v5.etta", "norm")


class Centred(Descent):
    """A user's method that needs something from clean frames."""

    name = "centred"
    needs_calibration = True

    @classmethod
    def prepare(cls, calibration):
        return {"centred/brightness": np.float32([calibration.frames["image"].mean()])}

    def adapt(self, inputs):
        return self.predict(inputs)


def test_a_users_method_prepares_itself_on_export(tmp_path):
    source, frames = graphs.saved(graphs.folded(), tmp_path / "net.onnx"), np.full((8, 16, 16, 3), 77, np.uint8)
    with pytest.raises(edge_tta.InputError, match="centred needs clean images"):
        edge_tta.export(source, tmp_path / "net.etta", prepare=[Centred], **graphs.PIXELS)
    edge_tta.export(source, tmp_path / "net.etta", prepare=[Centred], calibrate=frames, **graphs.PIXELS)
    with edge_tta.load(tmp_path / "net.etta", Centred) as adapter:
        assert adapter.info.prepared["centred/brightness"] == 77
