"""Frozen batch norms, as detectors' backbones have them, turned back into ordinary ones."""

import torch
from torch import Tensor, nn

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class _BatchNorm(nn.BatchNorm2d):
    """On the same tensors under the same names. timm's frozen layer brings its activation."""

    def __init__(self, frozen: nn.Module) -> None:
        super().__init__(len(frozen.weight), getattr(frozen, "eps", 1e-5), device=frozen.weight.device)
        self.weight, self.bias = (nn.Parameter(tensor, requires_grad=False) for tensor in (frozen.weight, frozen.bias))
        self.running_mean, self.running_var = frozen.running_mean, frozen.running_var
        self.act = getattr(frozen, "act", nn.Identity())
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(super().forward(x))


def _is_frozen_norm(layer: nn.Module) -> bool:
    """Each library has a class of its own, and all keep the scale and shift as buffers."""
    return not isinstance(layer, nn.modules.batchnorm._BatchNorm) and all(
        getattr(layer._buffers.get(name), "ndim", 0) == 1 for name in _TENSORS
    )


def thaw(module: nn.Module) -> None:
    """Changes `module` in place. A layer that computes anything but a batch norm is left as it is."""
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if _is_frozen_norm(layer):
                norm = _BatchNorm(layer)
                probe = (
                    torch.linspace(-3, 3, 4, device=norm.weight.device).view(2, 2).repeat(1, norm.num_features, 1, 1)
                )
                with torch.no_grad():
                    if torch.allclose(norm(probe), layer(probe), rtol=1e-3, atol=1e-3):
                        setattr(parent, name, norm)
