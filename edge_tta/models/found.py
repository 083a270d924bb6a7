"""What an origin, such as timm or an ONNX file, says about a model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Weights = str | os.PathLike[str] | None


@dataclass
class Found:
    """Whatever is left out is not known. The caller's options take the place of anything here."""

    module: Any  # a torch.nn.Module, a torch.export.ExportedProgram or an onnx.ModelProto
    preprocessing: dict[str, Any] = field(default_factory=dict)  # keywords of `inputs.describe`
    labels: Sequence[str] | None = None
    task: str | None = None
    task_options: Mapping[str, Any] = field(default_factory=dict)  # JSON
    transform: Callable[[Any], Any] | None = None  # the library's own preprocessing, from a PIL image
    original: Any = None  # an ONNX file's graph before its outputs were cut or joined
