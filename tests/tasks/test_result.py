from dataclasses import replace

import numpy as np
import pytest

import toy
from edge_tta import tasks
from edge_tta.tasks.result import stacked


def test_a_mask_is_each_pixels_best_class_and_confidence_is_their_mean():
    logits = np.random.default_rng(0).integers(-2, 3, (2, 3, 5, 7)).astype(np.float32)  # with many ties
    info = replace(toy.INFO, outputs={"logits": (3, 5, 7)}, task="segment")
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    results = [tasks.of(info).result(each, None) for each in logits]
    batch, single = stacked(results, logits), results[0]
    np.testing.assert_array_equal(batch.mask, logits.argmax(axis=1))
    np.testing.assert_array_equal(single.mask, logits[0].argmax(axis=0))
    assert batch.confidence == pytest.approx(probabilities.max(axis=1).mean(axis=(1, 2)))
    assert single.class_id == np.bincount(single.mask.ravel()).argmax()
