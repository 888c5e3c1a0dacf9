"""The second half of a layer: one gated MLP, or a mixture of them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from forerun.backends.contract import Ops, Routing, Tensor
from forerun.models.settings import Settings
from forerun.models.weights import Weights

# From the normed input and the residual to their sum.
Forward = Callable[[Ops, Tensor, Tensor], Tensor]

_MAX_WIDTH = 2**20
_MAX_EXPERTS = 2**12


@dataclass(frozen=True)
class Mlp:
    """down_proj(silu(gate_proj(x)) * up_proj(x))"""

    width: int
    _: KW_ONLY
    bias: bool = False

    def check(self, settings: Settings) -> None:
        settings.require(
            self.width <= _MAX_WIDTH,
            f"intermediate_size is {self.width}; the limit is {_MAX_WIDTH}",
        )

    def weight_count(self, hidden: int) -> int:
        return 3 * self.width * hidden

    def declare(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        gate_up = weights.gated([prefix], self.width, hidden, self.bias)
        down = weights.linear({prefix + "down_proj": hidden}, self.width, self.bias)
        return lambda ops, x, residual: down(ops, ops.linear(x, gate_up), residual)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """`chosen` of `count` MLPs for each token, by the scores of `gate`, and one that all share."""

    count: int
    chosen: int
    width: int
    shared_width: int = 0
    sigmoid: bool = False  # in place of a softmax over the scores
    normalize: bool = True  # the chosen experts' weights
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    bias_tensor: str | None = None  # added to the chances for choosing, but not for weighing

    def check(self, settings: Settings) -> None:
        Mlp(max(self.width, self.shared_width)).check(settings)
        settings.require(self.count <= _MAX_EXPERTS, f"the limit is {_MAX_EXPERTS} experts")
        settings.require(
            self.count % self.groups == 0
            and self.chosen_groups <= self.groups
            and self.chosen <= self.count // self.groups * self.chosen_groups,
            f"cannot choose {self.chosen} of {self.count} experts "
            f"from {self.chosen_groups} of {self.groups} groups",
        )

    def weight_count(self, hidden: int) -> int:
        return (3 * (self.count * self.width + self.shared_width) + self.count) * hidden

    def declare(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        router = weights.exact(prefix + "gate", self.count, hidden)
        bias = np.zeros(self.count, np.float32)
        if self.bias_tensor:
            bias = weights.vector(prefix + self.bias_tensor, self.count)
        prefixes = [f"{prefix}experts.{index}." for index in range(self.count)]
        gate_up, down = weights.experts(prefixes, self.chosen, self.width, hidden)
        routing = Routing(
            self.chosen, self.sigmoid, self.normalize, self.scale, self.groups, self.chosen_groups
        )
        shared = self.declare_shared(weights, prefix, hidden) if self.shared_width else None

        def forward(ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
            residual = shared(ops, x, residual) if shared else residual
            return ops.experts(x, ops.linear(x, router), routing, bias, gate_up, down, residual)

        return forward

    def declare_shared(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        return Mlp(self.shared_width).declare(weights, prefix + "shared_experts.", hidden)


FeedForward = Mlp | Experts
