"""Experts, and the row kernels of the newer families, against slow twins in float64."""

import numpy as np
import pytest

from forerun.backends.contract import Links, Routing
from forerun.backends.cpu.backend import CpuBackend
from forerun.batch import Slot, SlotTable
from forerun.pages import pages_for
from test_kernels import FORMATS, STORED, as_stored, multiply, normal, packed, run

EVERY_FORMAT = [*FORMATS, "q8_0", "q4_k"]
SOFTMAX = Routing(chosen=3, sigmoid=False, normalize=True, scale=1, groups=1, chosen_groups=1)
GROUPED = Routing(chosen=3, sigmoid=True, normalize=True, scale=2.5, groups=4, chosen_groups=2)
ROUTINGS = {
    "softmax": SOFTMAX,
    "unnormalized": SOFTMAX._replace(normalize=False),
    "one": SOFTMAX._replace(chosen=1),
    "all": SOFTMAX._replace(chosen=12),
    "sigmoid": GROUPED._replace(groups=1, chosen_groups=1, normalize=False),
    "grouped": GROUPED,
    "whole groups": GROUPED._replace(chosen=6),
    "groups of one": GROUPED._replace(groups=12, chosen_groups=5),
}


class Mixture:
    """Random experts, whose residual is minus their input."""

    def __init__(self, backend, format="f32", count=12, hidden=24, width=16):
        self.backend, self.format = backend, format
        self.bias = np.float32(0.1) * normal(count)
        self.gate_ups = normal(count, 2, width, hidden, seed=1) / np.float32(hidden**0.5)
        self.downs = normal(count, hidden, width, seed=2) / np.float32(width**0.5)
        self.gate_up = self._packed(self.gate_ups.reshape(-1, width, hidden), gated=True)
        self.down = self._packed(self.downs, gated=False)
        self._minus = packed(backend, "f32", -np.eye(hidden, dtype=np.float32))

    def _packed(self, parts, gated):
        matrix = self.backend.matrix(self.format, *parts.shape[1:], gated, len(self.bias))
        for part, weights in enumerate(parts):
            assert matrix.fill(part, 0, weights.astype(STORED.get(self.format, np.float32)))
        return matrix

    def logits(self, x, scores, routing):
        """A pass has one input, so the scores come from states that an earlier pass left."""
        backend, rows = self.backend, np.arange(len(x), dtype=np.int32)
        slot = Slot([0] * len(x), 0, range(pages_for(len(x))), len(x))
        batch, states = backend.preprocess(SlotTable.of([slot])), backend.states(*scores.shape)

        def remember(ops):
            ops.remember(given := ops.input(scores.shape[1]), states)
            return ops.output_rows(given)

        def mix(ops):
            state = ops.input(x.shape[1])
            matrices, residual = (self.gate_up, self.down), ops.linear(state, self._minus)
            return ops.experts(state, ops.recall(states), routing, self.bias, *matrices, residual)

        backend.record(remember)(batch, scores, Links(recalled=rows[:0], remembered=rows))
        return backend.record(mix)(batch, x, Links(recalled=rows, remembered=rows[:0]))

    def __call__(self, x, scores, routing):
        return self.logits(x, scores, routing).numpy()

    def weights(self, scores, routing):
        """Of every expert for every row: 0 where it is not chosen."""
        scores = scores.astype(float)
        logs = (
            np.logaddexp(0, scores) if routing.sigmoid else np.logaddexp.reduce(scores.T)[:, None]
        )
        probabilities = np.exp(scores - logs)
        ranks = (probabilities + self.bias).reshape(len(scores), routing.groups, -1)
        ranks[~best(np.sort(ranks)[..., -2:].sum(-1), routing.chosen_groups)] = -np.inf
        weights = probabilities * best(ranks.reshape(scores.shape), routing.chosen)
        totals = np.maximum(weights.sum(1, keepdims=True), 1e-12) if routing.normalize else 1
        return weights / totals * routing.scale

    def twin(self, x, scores, routing):
        def outputs(gate, up, down):
            gate, up, down = (as_stored(self.backend, self.format, w) for w in (gate, up, down))
            return (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T

        each = [outputs(*pair, down) for pair, down in zip(self.gate_ups, self.downs, strict=True)]
        return np.einsum("re,erh->rh", self.weights(scores, routing), each) - x


def best(values, count):
    """A mask of each row's largest. Ties go to the lower index."""
    return np.argsort(np.argsort(-values, kind="stable")) < count


@pytest.mark.parametrize("name", ROUTINGS)
def test_each_routing_matches_the_twin(backend, name):
    mixture, inputs = Mixture(backend), (normal(50, 24), 2 * normal(50, 12), ROUTINGS[name])
    np.testing.assert_allclose(mixture(*inputs), mixture.twin(*inputs), atol=2e-5)


@pytest.mark.parametrize("format", EVERY_FORMAT)
@pytest.mark.parametrize(
    ("rows", "count", "hidden", "width"),
    [(1, 3, 3, 1), (5, 17, 33, 31), (14, 5, 65, 100), (230, 4, 40, 17)],
)
def test_each_format_matches_the_twin(backend, format, rows, count, hidden, width):
    mixture = Mixture(backend, format, count, hidden, width)
    x, scores = normal(rows, hidden), normal(rows, count, seed=3)
    got, expected = mixture(x, scores, SOFTMAX), mixture.twin(x, scores, SOFTMAX)
    # Integer products round their inputs to 8 bits, and an expert has three products.
    bound = 1e-5 if format in ("f32", "f16", "bf16") else 0.04
    assert np.linalg.norm(got - expected) < bound * np.linalg.norm(expected + x)


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_an_expert_has_the_bits_of_a_lone_mlp(backend, format):
    mixture, x = Mixture(backend, format, count=3, hidden=45, width=70), normal(9, 45)
    scores = np.tile(np.float32([0, 0, 200]), (9, 1))
    inner = multiply(backend, packed(backend, format, *mixture.gate_ups[2]), x)
    expected = multiply(backend, packed(backend, format, mixture.downs[2]), inner) - x
    assert np.array_equal(mixture(x, scores, SOFTMAX._replace(chosen=1)), expected)


@pytest.mark.parametrize("routing", [SOFTMAX, GROUPED], ids=["softmax", "grouped"])
def test_ties_go_to_the_lower_index(backend, routing):
    mixture, x = Mixture(backend), normal(40, 24)
    mixture.bias[:] = 0
    scores = (normal(40, 12) > 0.7).astype(np.float32)
    scores[0] = 0
    assert np.flatnonzero(mixture.weights(scores, routing)[0]).tolist() == [0, 1, 2]
    np.testing.assert_allclose(
        mixture(x, scores, routing), mixture.twin(x, scores, routing), atol=2e-5
    )


@pytest.mark.parametrize("routing", [SOFTMAX, GROUPED], ids=["softmax", "grouped"])
def test_scores_far_into_the_tails(backend, routing):
    mixture, x, scores = Mixture(backend), normal(40, 24), 300 * normal(40, 12)
    scores[0], scores[1] = -1e30, 500
    np.testing.assert_allclose(
        mixture(x, scores, routing), mixture.twin(x, scores, routing), atol=2e-5
    )


@pytest.mark.parametrize("name", ROUTINGS)
def test_broken_scores_stay_in_their_rows(backend, name):
    mixture, x, scores = Mixture(backend), normal(12, 24), normal(12, 12)
    sound = mixture(x, scores, ROUTINGS[name])
    for row, value in enumerate([np.nan, np.inf, -np.inf]):
        scores[row], scores[row + 3, ::5] = value, value
    assert np.array_equal(mixture(x, scores, ROUTINGS[name])[6:], sound[6:])
    for row in range(6):
        logits = mixture.logits(x[row:][:1], scores[row:][:1], ROUTINGS[name])
        assert logits.experts_read == ROUTINGS[name].chosen


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_a_row_does_not_depend_on_its_company(backend, format):
    shape = {"hidden": 75, "width": 45}
    mixture, x, scores = Mixture(backend, format, **shape), normal(150, 75), normal(150, 12)
    x[::7] *= 1000
    scores[:, :2] += 3  # so that one expert has more rows than a block holds
    together = mixture(x, scores, GROUPED)
    for count in range(1, 15):
        rows = slice(count, 2 * count)
        assert np.array_equal(mixture(x[rows], scores[rows], GROUPED), together[rows])
    for threads in (1, 5):
        other = Mixture(CpuBackend(threads), format, **shape)
        assert np.array_equal(other(x, scores, GROUPED), together)


@pytest.mark.parametrize("rows", [1, 2, 5, 60])
def test_a_pass_counts_each_expert_once(rows):
    mixture, scores = Mixture(CpuBackend(1)), normal(rows, 12)
    touched = mixture.weights(scores, SOFTMAX).any(0).sum()
    assert mixture.logits(normal(rows, 24), scores, SOFTMAX).experts_read == touched


@pytest.mark.parametrize("head_dim", [2, 20, 64])
def test_norm_heads(backend, head_dim):
    x, weights = normal(20, 5 * head_dim), normal(3, head_dim)
    x[0] = 0
    got = run(backend, lambda ops: ops.norm_heads(ops.input(5 * head_dim), weights, 1e-5), x)
    heads = x.reshape(20, 5, -1).astype(float)
    heads[:, :3] *= weights / np.sqrt(np.mean(heads[:, :3] ** 2, 2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(got, heads.reshape(20, -1), rtol=2e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "pairs"), [(2, 1), (20, 3), (64, 17), (64, 32)])
def test_partial_and_interleaved_rope(backend, head_dim, pairs, interleaved):
    x, frequencies = normal(5, 3 * head_dim), np.abs(normal(pairs))

    def forward(ops):
        rotations = ops.rotations(frequencies, 1.25)
        return ops.rope(ops.input(3 * head_dim), rotations, 2, head_dim, interleaved)

    dimensions = np.arange(2 * pairs)
    real, imaginary = dimensions.reshape(-1, 2).T if interleaved else dimensions.reshape(2, -1)
    heads = x.reshape(5, 3, -1).astype(float)
    angles = np.arange(9000, 9005, dtype=np.float32)[:, None, None] * frequencies
    turned = heads[:, :2, real] + 1j * heads[:, :2, imaginary]
    turned *= 1.25 * np.exp(1j * angles.astype(float))
    heads[:, :2, real], heads[:, :2, imaginary] = turned.real, turned.imag
    got = run(backend, forward, x, cached=9000)
    np.testing.assert_allclose(got, heads.reshape(5, -1), atol=2e-6)


def test_join(backend):
    x, matrix = normal(300, 33), packed(backend, "f32", normal(7, 33))
    got = run(backend, lambda ops: ops.join(ops.linear(left := ops.input(33), matrix), left), x)
    assert np.array_equal(got, np.hstack([multiply(backend, matrix, x), x]))


def test_the_row_kernels_do_not_depend_on_company(backend):
    x = normal(400, 66)

    def forward(ops):
        normed = ops.norm_heads(ops.input(66), normal(2, 22), 1e-5)
        rotations = ops.rotations(np.abs(normal(7)), 1)
        return ops.join(*(ops.rope(normed, rotations, 2, 22, kind) for kind in (False, True)))

    together = run(backend, forward, x)
    assert np.array_equal(run(CpuBackend(5), forward, x), together)
    for start in range(1, 15):
        rows = slice(start, 2 * start)
        assert np.array_equal(run(backend, forward, x[rows], cached=start), together[rows])


def test_nothing_unchecked_reaches_a_kernel():
    backend, x, scores = CpuBackend(1), normal(2, 24), normal(2, 12)

    def mix(x=x, scores=scores, routing=SOFTMAX, **parts):
        mixture = Mixture(backend)
        vars(mixture).update(parts)
        mixture(x, scores, routing)

    def record(forward):
        backend.record(lambda ops: forward(ops, ops.input(24)))

    for cause, misuse in [
        ("wrong shape", lambda: mix(scores=normal(2, 11))),
        ("one bias", lambda: mix(bias=normal(11))),
        ("do not fit each other", lambda: mix(down=Mixture(backend, width=17).down)),
        ("do not fit each other", lambda: mix(down=Mixture(backend, count=11).down)),
        ("another backend", lambda: mix(down=Mixture(CpuBackend(1)).down)),
        ("routing", lambda: mix(routing=SOFTMAX._replace(chosen=0))),
        ("routing", lambda: mix(routing=GROUPED._replace(chosen=7))),
        ("routing", lambda: mix(routing=GROUPED._replace(groups=5))),
        ("routing", lambda: mix(routing=GROUPED._replace(chosen_groups=5))),
        ("no such part", lambda: Mixture(backend).down.fill(12, 0, normal(24, 16))),
        ("no such part", lambda: Mixture(backend).down.set_bias(12, normal(24))),
        ("norms do not fit", lambda: record(lambda ops, x: ops.norm_heads(x, normal(5, 5), 0))),
        ("same rows", lambda: record(lambda ops, x: ops.join(x, ops.output_rows(x)))),
        (
            "heads do not fit",
            lambda: record(lambda ops, x: ops.rope(x, ops.rotations(normal(5), 1), 2, 8, True)),
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            misuse()
