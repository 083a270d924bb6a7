"""What every method promises, whatever its loss."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import edge_tta
import subjects
from edge_tta import InputError, methods, tasks
from edge_tta.methods import Context, preparation
from edge_tta.methods.augment import augmented
from edge_tta.methods.batches import take
from edge_tta.methods.losses import Prediction
from edge_tta.methods.published.swr_nsp import NearestPrototype
from edge_tta_runtime import planner
from edge_tta_runtime.pytorch import TorchModel
from subjects import distance, frames

CASES = {
    "norm": ("convolutional", "norm", {}),
    "tent": ("convolutional", "tent", {}),
    "eata": ("convolutional", "eata", {"similarity": 0.8}),
    "eata-selected": ("convolutional", "eata", {"similarity": 1, "backward": "selected"}),
    "surgeon": ("convolutional", "surgeon", {"probe_every": 2}),
    "surgeon-all": ("convolutional", "surgeon", {"layers": "all", "consistency": True}),
    "surgeon-transformer": ("transformer", "surgeon", {}),
    "sar": ("convolutional", "sar", {}),
    "rotta": ("convolutional", "rotta", {"teacher_rate": 0.1}),
    "roid": ("convolutional", "roid", {}),
    "cafa": ("convolutional", "cafa", {}),
    "swr-nsp": ("convolutional", "swr-nsp", {}),
    "dpal": ("transformer", "dpal", {"predictor": True}),
    "2ltta": ("two", "2ltta", {}),
}


def started(name, method, options, plan=None, learn=lambda job, commit: commit(job()) or True):
    model, kind = subjects.model(name), methods.find(method)
    options = methods.parse_options(kind, {"batch_size": 8, **options})
    needs = kind.needs(model.info, options)
    plan = plan or next(planner.ladder(model, needs))
    return kind(model.open(plan, 1), options, Context(np.random.default_rng(0), lambda *_: None, learn))


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def one_by_one(adapter, batch):
    return np.stack([adapter(take(batch, index)).logits for index in range(len(batch["image"]))])


@pytest.mark.parametrize("engine", subjects.ENGINES)
@pytest.mark.parametrize("case", CASES)
def test_state_is_saved_loaded_and_reset_whole(case, engine, tmp_path):
    name, method, options = CASES[case]
    early, late = frames(name, 28, 1), frames(name, 28, 2)
    with (
        subjects.adapter(name, engine, method, batch_size=8, **options) as first,
        subjects.adapter(name, engine, method, batch_size=8, **options) as second,
    ):
        fresh = first(early).logits
        first.save_state(tmp_path / "learnt.state", frames=True)
        second.load_state(tmp_path / "learnt.state")
        assert same(first.method.state(), second.method.state())
        second.context.rng.bit_generator.state = first.context.rng.bit_generator.state
        assert np.array_equal(one_by_one(first, late), one_by_one(second, late))
        assert same(first.method.state(), second.method.state())
        assert first.context.updates or method == "norm"
        first.reset()
        assert np.array_equal(first(early).logits, fresh)


@pytest.mark.parametrize("case", ["eata-selected", "surgeon", "sar", "rotta"])
def test_a_state_with_an_array_of_the_wrong_shape_is_refused(case):
    running = started(*CASES[case])
    running(frames("convolutional", 27))
    state = running.state()
    for key in state.keys() - {"mean", "var"}:
        if not key.startswith("values"):
            with pytest.raises(ValueError, match=r"shape|frames"):
                running.restore({**state, key: np.stack([state[key]] * 2, axis=-1)})


@pytest.mark.parametrize("case", CASES)
def test_every_plan_on_the_ladder_works_and_takes_over_from_the_one_before(case):
    name, method, options = CASES[case]
    kind, model = methods.find(method), subjects.model(name)
    needs = kind.needs(model.info, methods.parse_options(kind, {**options, "batch_size": 12}))
    plans = {(plan.level, plan.batch, plan.trainable, plan.recompute): plan for plan in planner.ladder(model, needs)}
    state = {}
    for plan in plans.values():
        running = started(name, method, {**options, "batch_size": 12}, plan)
        running.restore(running.state() | {key: state[key] for key in state if not key.startswith("values")})
        before = running.statistics
        logits = running(frames(name, 2 * plan.batch + 1))
        assert logits.shape == (2 * plan.batch + 1, subjects.CLASSES) and np.isfinite(logits).all()
        if plan.level != "gradients":
            assert running.context.backward_frames == 0
            assert (running.statistics is before) == (plan.level == "frozen")
        state = running.state()
    assert plan.level == "frozen"


@pytest.mark.parametrize("method", ["tent", "eata", "surgeon", "sar", "rotta"])
def test_segmentation_is_adapted_pixel_by_pixel(method):
    options = {"consistency": True} if method == "surgeon" else {}
    running = started("segmenter", method, options)
    assert running(frames("segmenter", 16)).shape == (16, subjects.CLASSES, 16, 16)
    assert running.context.updates and np.isfinite(running.values).all()


def test_single_frames_are_answered_at_once_and_learnt_from_as_a_batch():
    batch = frames("convolutional", 9)
    whole, single = (started("convolutional", "tent", {"lr": 0.1}) for _ in range(2))
    source = single.predict(batch)
    whole(take(batch, slice(8)))
    lent = {"image": np.empty_like(batch["image"][:1])}
    answers = []
    for image in batch["image"]:
        lent["image"][0] = image
        answers.append(single(lent)[0])
    assert np.array_equal(single.values, whole.values)
    assert distance(answers[:8], source[:8]) < 1e-5
    assert distance(answers[8], whole.predict(batch)[8]) < 1e-5 < distance(answers[8], source[8])


def test_while_learning_is_refused_frames_are_answered_and_the_newest_wait():
    open_, batch = [], frames("convolutional", 20)
    running = started("convolutional", "tent", {}, learn=lambda job, commit: bool(open_) and not commit(job()))
    assert distance(running(batch), running.predict(batch)) < 1e-5
    for index in range(19):
        running(take(batch, slice(index, index + 1)))
    open_.append(True)
    running(take(batch, slice(19, 20)))
    newest = started("convolutional", "tent", {})
    newest(take(batch, slice(12, 20)))
    assert running.context.updates == 1
    assert distance(running.statistics, newest.statistics) < 1e-5


def test_a_job_that_runs_later_has_its_own_frames_and_changes_nothing_until_it_is_committed():
    jobs, batch = [], frames("convolutional", 8)
    later, now = started(*CASES["tent"], learn=lambda *job: not jobs.extend(job)), started(*CASES["tent"])
    now(batch)
    later(batch)
    batch["image"][:] = 0
    outcome = jobs[0]()
    assert later.values is later.engine.source_values and not later.learnt
    jobs[1](outcome)
    assert np.array_equal(later.values, now.values)


@pytest.mark.parametrize("case", ["eata", "eata-selected", "sar", "dpal", "surgeon"])
def test_a_batch_that_is_all_filtered_out_changes_nothing(case):
    name, method, options = CASES[case]
    running = started(name, method, {**options, "margin": 0, **({"selection": True} if method == "surgeon" else {})})
    before = running.state()
    running(frames(name, 8))
    assert same(running.state(), before) and running.context.updates == 0


@pytest.mark.parametrize("method", ["tent", "eata", "surgeon", "sar", "2ltta"])
def test_a_frame_that_is_not_finite_changes_nothing(method):
    running, batch = started("two", method, {}), frames("two", 8)
    running(batch)
    before = running.state()
    batch["audio"][3] = np.nan
    assert np.isfinite(running(batch)[4:]).all()
    assert same(running.state(), before)


def test_eata_can_back_propagate_selected_frames_alone():
    options, batch = {"similarity": 2, "margin": 0.2, "lr": 0}, frames("convolutional", 96)
    every, selected = (started("convolutional", "eata", {**options, "backward": way}) for way in ("all", "selected"))
    logits = every(batch)
    assert np.array_equal(selected(batch), logits)
    passed = (Prediction(logits).entropy < 0.2 * np.log(subjects.CLASSES)).sum()
    assert 8 <= selected.context.backward_frames == passed // 8 * 8 < every.context.backward_frames / 2


def test_sar_goes_back_to_the_source_when_entropy_collapses():
    running = started("convolutional", "sar", {"reset_below": 1})
    running(frames("convolutional", 8))
    assert running.context.updates == 1
    assert np.array_equal(running.values, running.engine.source_values)
    assert not any(array.any() for array in running.learnt.values())


def test_the_learning_rate_shrinks_with_a_batch_that_the_ceiling_cut():
    cut = replace(started(*CASES["tent"]).engine.plan, batch=8)
    assert started("convolutional", "tent", {"batch_size": 64}, cut).rate(8) == pytest.approx(2.5e-4 * 8 / 32)
    assert started("convolutional", "tent", {"batch_size": 16, "lr": 0.1}, cut).rate(8) == pytest.approx(0.05)
    assert started("convolutional", "tent", {"batch_size": 8, "lr": 0.1}, cut).rate(8) == 0.1


@pytest.mark.parametrize("method", ["frozen", "tent", "2ltta", "auto"])
def test_a_modality_that_drops_out_is_blank_and_teaches_nothing(method):
    batch = frames("two", 64)
    expected = subjects.reference("two")(*subjects.tensors({**batch, "audio": 0 * batch["audio"]}))["logits"]
    with subjects.adapter("two", "pytorch", method) as adapter:
        assert distance(adapter({"image": batch["image"]}).logits, expected) < 1e-4
        assert adapter({"audio": batch["audio"][0]}).logits.shape == (subjects.CLASSES,)
        assert adapter.context.backward_frames == 0


@pytest.mark.parametrize(
    ("method", "options", "mend"),
    [
        ("cafa", {}, "--prepare cafa --calibrate"),
        ("swr-nsp", {}, "--prepare swr-nsp --calibrate"),
        ("dpal", {}, "--prepare dpal "),
        ("dpal", {"predictor": True}, "--prepare dpal-predictor"),
        ("surgeon", {"layers": "all"}, "--trainable all"),
        ("eata", {"fisher_weight": 1}, "--calibrate"),
        ("2ltta", {}, "several inputs"),
        ("qmf", {}, "several inputs"),
    ],
)
def test_a_bundle_that_lacks_something_names_the_export_that_supplies_it(tiny_bundle, method, options, mend):
    with pytest.raises(InputError, match=mend):
        edge_tta.load(tiny_bundle, method, **options)


@pytest.mark.parametrize(
    ("prepare", "labels", "message"),
    [
        ("cafe", None, "no method 'cafe'"),
        ("cafa", None, "labelled images"),
        ("cafa", np.arange(8), "from 0 to 4"),
        ("swr-nsp", np.zeros(8, int), "two classes"),
    ],
)
def test_preparation_refuses_labels_that_will_not_do(prepare, labels, message):
    with pytest.raises(InputError, match=message):
        preparation.compute(subjects.model("convolutional"), [prepare], frames("convolutional", 8), labels)


def test_cafa_copes_with_absent_classes_and_one_image_for_each():
    model = TorchModel(subjects.source("convolutional"), (subjects.IMAGE,))
    model.info = tasks.assign(model.info, None)
    prepared = preparation.compute(model, ["cafa"], frames("convolutional", 3), np.array([0, 1, 3]), always=())
    model.info = replace(model.info, prepared=prepared)
    with edge_tta.Adapter(model, "cafa") as adapter:
        adapter(frames("convolutional", 16))
        assert adapter.context.updates == 1


def test_swr_prototypes_tell_the_source_classes_apart():
    clean, labels = subjects.calibration()
    features = subjects.reference("convolutional").encode(*subjects.tensors(clean)).detach().numpy()
    nearest = NearestPrototype(features, subjects.model("convolutional").info.prepared)
    assert (nearest.prediction.p.argmax(axis=1) == labels).mean() > 0.6


def test_dpal_changes_a_copy_and_matches_tokens_threaded_through_the_blocks():
    plain, net = subjects.source("transformer"), subjects.reference("transformer")
    assert not any("shift" in name for name, _ in plain.named_parameters())
    image = subjects.tensors(frames("transformer", 2))[0]
    tokens = net._pos_embed(net.patch_embed(image))
    tokens = torch.cat([tokens[:, :1], tokens], dim=1)
    for block in net.blocks:
        block.lift_offset.data.normal_(), block.shift_token.data.normal_()
        tokens = block.forward(torch.cat([block.shift_token.expand(2, 1, -1), tokens[:, 1:]], dim=1))
        tokens[:, 1] -= torch.nn.functional.gelu(block.lift_offset)
    assert distance(net(image)["logits"], net.head(net.norm(tokens)[:, 1])) < 1e-9
    with pytest.raises(InputError, match="class token"):
        preparation.modify(subjects.source("convolutional"), ["dpal"])


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_changes_colours_but_moves_no_pixel_of_a_segmentation(channels):
    image = np.full((2, 16, 16, channels), 40, np.uint8)
    image[:, :, :5] = 200
    moved = {}
    for name in ("segmenter", "convolutional"):
        draws = [augmented({"image": image}, subjects.model(name).info, np.random.default_rng(n)) for n in range(8)]
        changed = np.concatenate([draw["image"] for draw in draws]).astype(float)
        assert np.ptp(changed.mean(axis=(1, 2, 3))) > 10
        moved[name] = ((changed > changed.mean(axis=(1, 2, 3), keepdims=True) + 15) != (image[0] > 100)).mean()
    assert moved["segmenter"] == 0 and moved["convolutional"] > 0.1
