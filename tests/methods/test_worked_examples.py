"""Each method's arithmetic on numbers small enough to check by hand."""

import numpy as np
import pytest
import torch

from edge_tta.methods import qmf_training
from edge_tta.methods.losses import Prediction, entropy_limit
from edge_tta.methods.optimisers import Optimiser
from edge_tta.methods.published import cafa, dpal, eata, qmf, sar, surgeon, swr_nsp, swr_nsp_source, two_level
from edge_tta.methods.published.rotta import Bank
from edge_tta_runtime.engine import Storage


def near(expected):
    return pytest.approx(np.array(expected), abs=1e-5)


def test_tent_entropy_and_its_gradient():
    prediction = Prediction(np.array([[2.0, 0, 0]]))
    assert prediction.entropy == near([0.665573])
    assert prediction.entropy_gradient() == near([[-0.335278, 0.167639, 0.167639]])


@pytest.mark.parametrize(
    ("before", "chosen", "loss", "after"),
    [
        (None, [True, True, False], 0.172448, (0.485656, 0.502186, 0.012158)),
        (np.array([0.9, 0.05, 0.05]), [False, True, False], 0.114431, (0.810665, 0.143670, 0.045665)),
    ],
)
def test_eata_filters_weights_and_running_prediction(before, chosen, loss, after):
    prediction, limit = Prediction(np.array([[4.0, 0, 0], [0, 5, 0], [1, 0, 0]])), entropy_limit(3)
    selected, running = eata.select(prediction, 0.4, before, 0.4)
    assert selected.tolist() == chosen
    assert prediction.certainty_weights(selected, limit) @ prediction.entropy == near(loss)
    assert running == near(after)


def test_sar_steps_with_the_gradient_at_the_offset():
    values, curvature = np.ones(2), np.array([3.0, 4.0])
    offset = sar.ascent(curvature * values, 0.05)
    assert offset == near([0.03, 0.04])
    assert Optimiser("sgd", 0).step(values, curvature * (values + offset), 0.1) == near([0.691, 0.584])


def test_surgeon_ratios_follow_gradient_and_memory_importance():
    ratios = surgeon.paper_ratios(np.array([0.1, 0.4, 0.2]), np.array([800, 150, 50]), 1000)
    assert 1 - ratios == near([0.970594, 0, 0.210453])


def test_surgeon_shares_out_exactly_its_budget():
    sizes, ratios = dict(enumerate([800, 150, 50])), dict(enumerate([0.02, 1, 0.04]))
    keep = surgeon.budgeted_ratios(ratios, sizes, Storage(4, 0.25))
    assert keep[1] == 1 and keep[2] == pytest.approx(2 * keep[0])
    assert 800 * (4 * keep[0] + 1) + 150 * 4 + 50 * (4 * keep[2] + 1) == pytest.approx(1000 * 2)


def test_rotta_bank_drops_the_uncertain_and_replaces_the_stale():
    bank = Bank(2, 2)
    for number, (label, entropy) in enumerate([(0, 0.3), (0, 0.6), (0, 0.35), (1, 0.1)]):
        bank.offer({"image": np.array([number])}, label, entropy)
    assert bank.frames["image"].ravel().tolist() == [2, 3]
    assert bank.ages.tolist() == [2, 1]
    assert 1 - bank.staleness() == near([0.268941, 0.377541])


def test_cafa_loss_is_the_log_share_of_the_own_distance():
    held = {"means": np.array([[0.0, 0], [4, 0]]), "whitening": np.array([np.eye(2), np.diag([0.5, 1])])}
    assert cafa.alignment(np.ones((1, 2)), np.array([0]), "class", held)[0] == near(-0.965081)


def test_swr_penalties_and_nearest_prototypes():
    assert swr_nsp_source.penalties(np.array([0.2, 0.5, 0.8])) == near([0, 0.25, 1])
    prepared = {f"swr-nsp/{name}": np.eye(2) for name in ("first", "second", "prototypes")}
    prepared |= {"swr-nsp/first_bias": np.zeros(2), "swr-nsp/second_bias": np.zeros(2)}
    prediction = swr_nsp.NearestPrototype(np.array([[3.0, 4]]), prepared).prediction
    assert prediction.p == near([[0.119203, 0.880797]])
    assert prediction.entropy == near([0.365334])


def test_dpal_similarity_counts_every_pair():
    assert dpal.dissimilarity(np.array([[[1.0, 0]], [[1, 1]]]))[0] == near(-0.853553)


def test_2ltta_encoder_entropy_runs_over_tokens():
    assert two_level.encoder_loss(np.array([[[2.0, 0], [0, 1], [0, 0]]]), entropy_limit(3))[0] == near(0.550793)
    mean = Prediction(np.array([[2.0, 0, 0], [0, 1, 0]])).mean()
    assert mean @ np.log(mean) == near(-1.006199)


def test_qmf_weights_each_modality_by_its_energy():
    first, second = np.array([[4.0, 0, 0]]), np.array([[0.0, 1, 0]])
    assert qmf.fuse([first, second]) == near([[1.614391, 0.155144, 0]])
    assert qmf_training.fuse(torch.tensor(np.array([first, second]))).numpy() == near([[1.614391, 0.155144, 0]])
    assert qmf.confidence(first - 10) == near([[-0.596402]])
    assert qmf.fuse([first - 10, second], clamp=True).argmax() == 1


def test_qmf_ranking_tolerates_the_gap_in_difficulty():
    assert qmf_training.ranking_loss(torch.tensor([0.8, 0.3]), torch.tensor([0.6, 0.4])).item() == near(0.3)


def test_qmf_training_loss_ranks_by_the_history_before_the_batch():
    logits, labels = torch.tensor([[[4.0, 0, 0], [1, 0, 0]], [[0, 1, 0], [0, 0, 0]]]), torch.tensor([1, 0])
    loss, entropy = qmf_training.QmfLoss(3, 2, ranking_weight=1), torch.nn.functional.cross_entropy
    plain = entropy(qmf_training.fuse(logits), labels) + entropy(logits[0], labels) + entropy(logits[1], labels)
    assert loss(logits, labels, torch.tensor([0, 1])).item() == near(plain.item())
    assert loss.history[0].numpy() == near([4.035976, 0.551445, 0])
    loss.history[:] = torch.tensor([[1, 0.9, 0], [0, 1, 1]])
    assert loss(logits, labels, torch.tensor([0, 1])).item() == near(plain.item() + 0.403598 - 0.155144 - 0.1)
