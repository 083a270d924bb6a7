"""A model whose memory is easy to work out by hand, and a method whose learning is easy to follow."""

import threading

import numpy as np

from edge_tta.methods import Method
from edge_tta_runtime.engine import Capabilities, Needs, Statistics
from edge_tta_runtime.info import Input, Layer, ModelInfo, Parameter
from edge_tta_runtime.sizes import MIB

FRAME = np.zeros((8, 8, 3), np.uint8)
NAMES = ("first", "second", "third", "fourth")
INFO = ModelInfo(
    "toy",
    "toy-fingerprint",
    (Input("image", FRAME.shape, mean=(0.5,) * 3, std=(0.5,) * 3),),
    {"logits": (3,)},
    tuple(Parameter(f"{name}.weight", (2,), "scale", name) for name in NAMES),
    tuple(Layer(name, "batch_norm", 2, 128) for name in NAMES),
    ("a", "b", "c"),
)


class Engine:
    info = INFO

    def __init__(self, plan):
        self.plan, self.closed = plan, threading.Event()
        self.source_values = np.ones(2 * len(plan.trainable), np.float32)
        self.source_statistics = Statistics(np.zeros(8, np.float32), np.ones(8, np.float32))

    def predict(self, inputs, values, statistics):
        return {"logits": np.tile(np.float32([0, values.sum(), 1]), (len(inputs["image"]), 1))}

    def serve(self, *arguments):
        return self.predict(*arguments)["logits"]

    def commit(self):
        pass

    def close(self):
        self.closed.set()


class Model:
    """Frozen takes 40MiB. Statistics take 20 more, and each layer that is trained another 20."""

    info, capabilities = INFO, Capabilities(bf16=True, drop_weights=True)

    def __init__(self):
        self.engines = []

    def cost(self, plan, threads):
        return {
            "weights": 40 * MIB,
            "working": 20 * MIB * (plan.level != "frozen"),
            "saved": 20 * MIB * len(plan.trainable),
        }

    def open(self, plan, threads):
        assert all(engine.closed.is_set() for engine in self.engines), "two engines would be open at once"
        self.engines.append(Engine(plan))
        return self.engines[-1]


class Counting(Method):
    """Each frame adds one to every trained value and to the mean, and ten to a second vector."""

    name = "counting"

    @classmethod
    def needs(cls, info, options):
        return Needs(trainable=info.affine)

    def __init__(self, engine, options, context):
        super().__init__(engine, options, context)
        self.tens, self.last = np.zeros_like(self.values), FRAME

    def __call__(self, inputs):
        logits = self.predict(inputs)
        self.last = inputs["image"][-1].copy()
        if self.engine.plan.level != "frozen":
            self.context.learn(self.step)
        return logits

    def step(self):
        self.values, self.tens = self.values + 1, self.tens + 10
        self.statistics = self.statistics._replace(mean=self.statistics.mean + 1)
        self.context.updates += 1

    def state(self):
        return {**super().state(), "values_tens": self.tens, "frames": self.last}

    def restore(self, state):
        super().restore(state)
        self.tens, self.last = state["values_tens"], state.get("frames", FRAME)
