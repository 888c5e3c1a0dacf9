"""Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal.

PyTorch's own always iterates in bf16, which many processors lack.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
_DECAY = 0.3
_QUINTIC = 3.4445, -4.775, 2.0315  # pushes every singular value towards 1
_UPDATE_SIZE = 0.2  # like Adam's (Liu et al., arXiv 2502.16982)


class Muon:
    """A vector's update is only scaled to that size."""

    def __init__(self, weights: Mapping[str, Tensor], compute_dtype: torch.dtype) -> None:
        self.momenta = {name: torch.zeros_like(it) for name, it in weights.items()}
        self._weights, self._compute_dtype = weights, compute_dtype

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, weight in self._weights.items():
            assert weight.grad is not None
            momentum = self.momenta[name].lerp_(weight.grad, 1 - _MOMENTUM)
            update, weight.grad = weight.grad.lerp_(momentum, _MOMENTUM), None
            update /= update.norm().clamp(min=1e-12)
            if weight.ndim > 1:
                update = _orthogonal(update.to(self._compute_dtype))
                weight.mul_(1 - rate * _DECAY)
            weight.sub_(update, alpha=rate * _UPDATE_SIZE * max(weight.shape) ** 0.5)


def _orthogonal(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return _orthogonal(x.T).T
    first, third, fifth = _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x
