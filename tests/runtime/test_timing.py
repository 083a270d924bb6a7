"""Time by op, on a clock that counts its own readings."""

import itertools

from edge_tta.models.inputs import examples
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.graph.timing import time_ops


def test_every_op_of_every_pass_is_timed_for_one_frame(tiny_bundle):
    model = Bundle(tiny_bundle)
    plan = Plan("gradients", 4, model.info.affine)
    times = time_ops(model, plan, examples(model.info.inputs, 1), 2, runs=2, clock=itertools.count().__next__)
    assert {(each.phase, each.seconds) for each in times} == {("serve", 1), ("forward", 0.25), ("backward", 0.25)}
    norms = [layer.name for layer in model.info.batch_norms]
    assert [each.layer for each in times if each.kind == "norm_backward"] == norms[::-1]
