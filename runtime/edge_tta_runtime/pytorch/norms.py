"""Norm layers that save their normalised input in whatever form the plan asks for.

With `u` the normalised input, `g` the output's gradient and `s` the standard deviation, the input's gradient is
`(g - mean(g) - u mean(g u)) / s`. That is exact when `u` is, and degrades gently when `u` is pruned or quantised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .saved import SavedTensor

Save = Callable[[Tensor], SavedTensor]


class Blend(NamedTuple):
    """The statistics that a batch norm uses, of which `share` comes from the batch."""

    mean: Tensor
    var: Tensor
    batch_mean: Tensor
    share: float
    eps: float


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, shift: Tensor, blend: Blend, save: Save) -> Tensor:
        context.blend, context.scale = blend, scale.detach()
        context.saved = save(functional.batch_norm(x, blend.mean, blend.var, eps=blend.eps))
        return functional.batch_norm(x, blend.mean, blend.var, scale, shift, eps=blend.eps)

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        blend, u = context.blend, context.saved.load()
        del context.saved
        axes, column = [0, *range(2, g.ndim)], (-1, *[1] * (g.ndim - 2))
        d_scale, d_shift = (g * u).sum(axes), g.sum(axes)
        if not context.needs_input_grad[0]:
            return None, d_scale, d_shift, None, None
        inverse_std = torch.rsqrt(blend.var + blend.eps)
        gain = context.scale * inverse_std
        pull = -blend.share * gain * len(gain) / g.numel()
        # The batch's variance is taken about its own mean, while `u` is centred on the blend's.
        offset = pull * (d_shift + d_scale * (blend.mean - blend.batch_mean) * inverse_std)
        dx = (u * (pull * d_scale).view(column)).add_(offset.view(column)).addcmul_(g, gain.view(column))
        return dx, d_scale, d_shift, None, None


class RowNorm(torch.autograd.Function):
    """Layer and group norm: both normalise runs of `width` elements. `scale` and `shift` broadcast against `x`."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, shift: Tensor, width: int, eps: float, save: Save) -> Tensor:
        u, _, inverse_std = torch.native_layer_norm(x.reshape(-1, width), [width], None, None, eps)
        context.saved, context.scale = save(u), scale.detach()
        context.save_for_backward(inverse_std)
        return torch.addcmul(shift, u.view(x.shape), scale)

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        u, scale, dx = context.saved.load(), context.scale, None
        del context.saved
        d_scale, d_shift = (g * u.view(g.shape)).sum_to_size(scale.shape), g.sum_to_size(scale.shape)
        if context.needs_input_grad[0]:
            rows = (g * scale).reshape(u.shape)
            slope = (rows * u).mean(dim=1, keepdim=True)
            rows.sub_(rows.mean(dim=1, keepdim=True)).addcmul_(u, slope, value=-1).mul_(context.saved_tensors[0])
            dx = rows.view(g.shape)
        return dx, d_scale, d_shift, None, None, None
