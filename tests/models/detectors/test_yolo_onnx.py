"""YOLO files with no options, against ONNX Runtime on the whole file with a plain NMS."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import detectors
import edge_tta
import graphs
from edge_tta import InputError
from edge_tta.models.opening import resolve
from suppression import plain_nms

PIXELS, TRUTH, _ = detectors.scene(7)


def expected(model, kind):
    (output,) = graphs.run(model, np.float32(PIXELS / 255).transpose(2, 0, 1)[None])
    rows = output[0].T if kind == "v8" else output[0]
    scores = rows[:, 5:] * rows[:, 4:5] if kind == "v5" else rows[:, 4:]
    order = np.argsort(-scores.max(axis=1))[: (scores.max(axis=1) > 0.25).sum()]
    boxes, classes = rows[order, :4], scores[order].argmax(axis=1)
    kept = slice(None)
    if kind in ("v5", "v8"):
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        kept = plain_nms(boxes, classes)
    return boxes[kept], scores[order].max(axis=1)[kept], classes[kept]


def opened(model, folder, **options):
    edge_tta.export(graphs.saved(model, folder / "model.onnx"), folder / "model.etta", **options)
    return edge_tta.load(folder / "model.etta", "frozen")


def ending(model, *nodes, **constants):
    """With more nodes after its output."""
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(numpy_helper.from_array(np.array(x), name) for name, x in constants.items())
    model.graph.ClearField("output")
    model.graph.output.append(helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, [None] * 3))
    return model


def with_nms(model):
    nodes = [
        helper.make_node("Split", ["output0", "four"], ["centred", "class_scores"], axis=1),
        helper.make_node("Transpose", ["centred"], ["listed"], perm=[0, 2, 1]),
        helper.make_node("NonMaxSuppression", ["listed", "class_scores", "cap"], ["picks"], center_point_box=1),
        helper.make_node("Gather", ["picks", "third"], ["picked"], axis=1),
        helper.make_node("Gather", ["listed", "picked"], ["final"], axis=1),
    ]
    return ending(model, *nodes, four=[4, 2], cap=[10], third=2)


def with_plug_in(model):
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    return ending(model, helper.make_node("EfficientNMS_TRT", ["output0"], ["final"], domain="TRT"))


def changed(model, name, factor):
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(factor * numpy_helper.to_array(tensor), name))
    return model


@pytest.mark.parametrize("kind", detectors.BINS)
def test_each_head_gives_the_files_own_boxes(tmp_path, kind):
    with opened(detectors.model(kind), tmp_path) as adapter:
        found, (spec,) = adapter(PIXELS), adapter.info.inputs
    boxes, scores, classes = expected(detectors.model(kind), kind)
    assert np.allclose(found.boxes, boxes, atol=1e-3) and np.allclose(found.scores, scores, atol=1e-5)
    assert found.labels == [detectors.NAMES[index] for index in classes] and set(classes) == {0, 1}
    assert (spec.shape, spec.resize, spec.mean, spec.std) == ((64, 96, 3), "letterbox", (0, 0, 0), (1, 1, 1))


def test_boxes_are_in_the_pixels_of_a_larger_frame_with_other_proportions(tmp_path):
    wide = detectors.scene(7, scale=3)[0][12:-12]
    with opened(detectors.model(), tmp_path, precision="int8") as adapter:
        found = adapter(wide)
    assert np.allclose(found.boxes[np.argsort(found.class_ids)], 3 * TRUTH - [0, 12, 0, 12], atol=2)


@pytest.mark.parametrize("finish", [with_nms, with_plug_in])
def test_nms_in_the_graph_is_cut_off(tmp_path, finish):
    with opened(finish(detectors.model("v8")), tmp_path) as adapter:
        assert np.allclose(adapter(PIXELS).boxes, expected(detectors.model("v8"), "v8")[0], atol=1e-3)


def test_anchors_come_from_the_graph_and_no_metadata_is_needed(tmp_path):
    model = changed(detectors.model(), "anchors1", np.float32(1.125))
    model.ClearField("metadata_props")
    source = resolve(graphs.saved(model, tmp_path / "bare.onnx"))
    assert source.task_options["anchors"] == [[[16, 16], [10, 30]], [[45, 27], [33.75, 68.625]]]


@pytest.mark.parametrize("classes", [4, 32])
def test_classes_are_told_from_a_box_of_as_many_numbers(tmp_path, classes):
    model = detectors.model("v26" if classes == 4 else "v8")
    for tensor in model.graph.initializer:
        if tensor.name.startswith("classes"):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).repeat(classes // 2, 0), tensor.name))
    nodes = list(model.graph.node)
    place = next(index for index, node in enumerate(nodes) if node.output[0] == "class1")
    nodes.insert(place - 2, nodes.pop(place))  # one level has its classes first
    model.graph.CopyFrom(helper.make_graph(nodes, "", model.graph.input, model.graph.output, model.graph.initializer))
    with opened(model, tmp_path, labels=list(map(str, range(classes)))) as adapter:
        found = adapter(PIXELS)
    assert np.allclose(found.boxes[found.class_ids == 0][0], TRUTH[0], atol=1)


def test_free_sides_take_the_size_of_the_metadata_or_of_the_caller(tmp_path):
    model = detectors.model("v8")
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    model.metadata_props.add(key="imgsz", value="[64, 96]")
    path = graphs.saved(model, tmp_path / "free.onnx")
    assert resolve(path).inputs[0].shape == (64, 96, 3)
    with pytest.raises(InputError, match=r"multiples of 16. Give --size 64x96"):
        resolve(path, size=(60, 90))


def unknown_files():
    pose, raw = detectors.model("v8"), detectors.model()
    pose.metadata_props.add(key="task", value="pose")
    raw.graph.ClearField("output")
    raw.graph.output.extend(
        helper.make_tensor_value_info(f"raw{n}", onnx.TensorProto.FLOAT, [None] * 4) for n in (0, 1)
    )
    yield pose, "YOLO pose model.*task=detect"
    yield raw, "14x8x12, 14x4x6.*Save it with that decoding"
    yield changed(detectors.model(), "grid1", np.float32(2)), "not followed by the decoding.*--task package"
    yield with_nms(changed(detectors.model("v8"), "steps", np.float32(2))), "NMS inside.*without NMS"


@pytest.mark.parametrize(("model", "message"), list(unknown_files()), ids=["pose", "raw", "other", "nms"])
def test_an_unknown_head_is_refused_with_the_mend(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        opened(model, tmp_path)
    assert not (tmp_path / "model.etta").exists()


def test_a_classifier_is_left_alone_unless_it_is_called_a_detector(tmp_path):
    path = graphs.saved(graphs.folded(), tmp_path / "classifier.onnx")
    assert resolve(path, **graphs.PIXELS).task is None
    with pytest.raises(InputError, match=r"--task package.module:Class"):
        edge_tta.export(path, tmp_path / "model.etta", task="detect", **graphs.PIXELS)


@pytest.mark.parametrize("method", ["tent", "eata", "surgeon"])
def test_published_methods_take_steps_on_a_detector(tmp_path, method):
    frames = np.stack([detectors.scene(index)[0] for index in range(8)])
    path = detectors.bundle(tmp_path)
    with edge_tta.load(path, method, batch_size=4, **({"margin": 1} if method == "eata" else {})) as adapter:
        found = [adapter(frame) for frame in frames]
        assert adapter.report()["updates"] >= 1
    assert np.allclose(found[-1].boxes[np.argsort(found[-1].class_ids)], TRUTH, atol=2)
