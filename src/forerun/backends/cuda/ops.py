"""The contract's operations, as launches over fixed buffers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.backends.contract import Activation, Glu, Routing
from forerun.backends.cuda import attention, experts, int8_cache, matmul, rowwise
from forerun.backends.cuda.attention import Jobs
from forerun.backends.cuda.buffers import Buffers, Rows, Value
from forerun.backends.cuda.gpu import Gpu, Launch
from forerun.backends.cuda.packing import Packed
from forerun.backends.cuda.recurrent import CudaRecurrentCache
from forerun.backends.cuda.rowwise import Rotated
from forerun.backends.cuda.tilings import EXPERT_ROWS
from forerun.backends.cuda.tuning import Tuner, Use
from forerun.backends.torch.matrix import DeviceMatrix
from forerun.backends.torch.storage import DeviceCache, DeviceStates

Operand = Value | Rotated


class Workspace(NamedTuple):
    """What all the plans of one pass share."""

    gpu: Gpu
    tuner: Tuner
    compute_dtype: torch.dtype  # of a matmul's input. The residual and logits stay in float32
    packed: Packed
    sliding: tuple[Packed, ...]
    steps: Tensor
    buffers: Buffers
    given: Tensor  # the caller's rows
    links: Tensor  # the recalled rows, and the remembered
    experts_read: Tensor  # by each layer of experts
    every_head: dict[int, Tensor]  # as picks, by their number


class Planner:
    """Plays a tape into a list of launches, and runs none of them."""

    def __init__(self, space: Workspace, tokens: Rows, outputs: Rows) -> None:
        self.launches: list[Launch] = []
        self._space, self._tokens, self._outputs = space, tokens, outputs
        self._jobs: dict[int, Jobs] = {}
        self._expert_layers = 0
        self.keep_only([])

    def keep_only(self, needed: Iterable[Operand | None]) -> None:
        values = [it for one in needed for it in (one if isinstance(one, Rotated) else [one])]
        held = [it.data for it in values if isinstance(it, Value)]
        self._space.buffers.keep_only(held + [it for jobs in self._jobs.values() for it in jobs])

    def plain(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        out = self._new(x.x.rows, x.x.width)
        self.launches.append(rowwise.place(x, out.data))
        return out

    def input(self, width: int) -> Value:
        return Value(self._space.given, self._tokens)

    def embed(self, table: DeviceMatrix) -> Value:
        out = self._new(self._tokens, table.inputs)
        self.launches.append(matmul.embedding(self._space.packed.ids, table, out))
        return out

    def rms_norm(self, x: Operand, weight: Tensor, epsilon: float) -> Value:
        return self._norm(self.plain(x), weight[None], epsilon, self._space.compute_dtype)

    def norm_heads(self, x: Operand, weights: Tensor, epsilon: float) -> Value:
        return self._norm(self.plain(x), weights, epsilon, torch.float32)

    def linear(self, x: Operand, matrix: DeviceMatrix, residual: Operand | None = None) -> Value:
        x, compute_dtype = self.plain(x), self._space.compute_dtype
        added = self.plain(residual).data if residual else None
        is_inner = matrix.gated and added is None
        out = self._new(x.rows, matrix.outputs, compute_dtype if is_inner else torch.float32)
        self._multiply(x, matrix, added, out.data)
        return out

    def rotations(self, frequencies: Tensor, scale: float) -> Value:
        out, positions = self._new(self._tokens, 2 * len(frequencies)), self._space.packed.positions
        self.launches.append(rowwise.rotations(positions, frequencies, scale, out))
        return out

    def rope(
        self, x: Operand, rotations: Value, heads: int, head_dim: int, interleaved: bool
    ) -> Rotated:
        return Rotated(self.plain(x), rotations, heads, head_dim, interleaved)

    def join(self, left: Operand, right: Operand) -> Value:
        left, right = self.plain(left), self.plain(right)
        dtype = torch.promote_types(left.data.dtype, right.data.dtype)
        out = self._new(left.rows, left.width + right.width, dtype)
        self.launches.append(rowwise.copy(left.data, out.data, out.rows))
        self.launches.append(rowwise.copy(right.data, out.data, out.rows, column=left.width))
        return out

    def experts(
        self,
        x: Operand,
        scores: Value,
        routing: Routing,
        bias: Tensor,
        gate_up: DeviceMatrix,
        down: DeviceMatrix,
        residual: Operand,
        glu: Glu | None = None,
        scales: Tensor | None = None,
    ) -> Value:
        x, residual, space, chosen = (
            self.plain(x),
            self.plain(residual),
            self._space,
            routing.chosen,
        )
        rows, take, count = x.rows, space.buffers.take, gate_up.count
        picks = experts.Picks(
            *(take(rows.capacity, chosen, it) for it in (torch.int32, torch.float32))
        )
        tiles = self._tiles(rows, chosen, count)
        inner = Value(take(rows.capacity * chosen, down.inputs, space.compute_dtype), rows)
        results = take(rows.capacity * chosen, down.outputs, torch.float32)
        out, own_tiles = self._new(rows, down.outputs), tiles._replace(picks_per_input=1)
        self.launches += [
            experts.route(scores, routing, bias, scales, picks),
            experts.group(
                picks.experts, rows, count, tiles, space.experts_read[self._expert_layers :]
            ),
        ]
        self._multiply(x, gate_up, None, inner.data, tiles, glu)
        self._multiply(inner, down, None, results, own_tiles)
        self.launches.append(experts.combine(results, picks, residual, out.data))
        self._expert_layers += 1
        return out

    mixture = experts

    def recall(self, states: DeviceStates) -> Value:
        out = self._new(self._tokens, states.rows.shape[1])
        self.launches.append(rowwise.copy(states.rows, out.data, out.rows, self._space.links[0]))
        return out

    def remember(self, x: Operand, states: DeviceStates) -> None:
        x = self.plain(x)
        self.launches.append(rowwise.copy(x.data, states.rows, x.rows, None, self._space.links[1]))

    def store(self, kv: Operand, cache: DeviceCache, layer: int) -> None:
        self._store(self._space.packed, kv, None, cache, layer)

    def attention(self, qkv: Operand, cache: DeviceCache, layer: int, scale: float) -> Value:
        return self.layer_attention(qkv, cache, layer, scale, None, True, None)

    def layer_attention(
        self,
        x: Operand,
        cache: DeviceCache,
        layer: int,
        scale: float,
        sliding: int | None,
        stores: bool,
        sinks: Tensor | None,
    ) -> Value:
        space, stored, shape = self._space, cache.entries[layer], cache.shape
        packed = space.packed if sliding is None else space.sliding[sliding]
        width = (x if isinstance(x, Value) else x.x).width - stores * stored[:, 0].numel()
        heads, lanes = width // shape.head_dim, attention.LANES.value
        jobs = self._listed_jobs(attention.tile_shape(heads // shape.heads, stored)[0])
        queries = self._new(self._tokens, width, attention.query_dtype(stored))
        widths, sizes = (width, heads, heads), cache.sizes(layer)
        take, spread = space.buffers.take, min(self._tokens.capacity, attention.SPREAD_ROWS.value)
        partial = attention.Partial(*(take(spread, lanes * it, torch.float32) for it in widths))
        out = self._new(self._tokens, width, space.compute_dtype)
        merged = out if sizes is None else self._new(self._tokens, width)
        self._store(packed, x, queries, cache, layer, stores)
        self.launches += [
            attention.attend(
                space.gpu, packed, jobs, queries, stored, sizes, scale, partial, sinks, merged
            ),
            attention.merge(packed, jobs, partial, shape.head_dim, sinks, merged),
        ]
        if sizes is not None:
            self.launches.append(int8_cache.turn(merged, shape.head_dim, out))
        return out

    def slice_heads(self, x: Operand, heads: int, start: int, width: int) -> Value:
        x = self.plain(x)
        out = self._new(x.rows, heads * width)
        self.launches.append(rowwise.copy_heads(x.data, start, out, 0, heads, width))
        return out

    def join_heads(self, left: Operand, right: Operand, heads: int) -> Value:
        left, right = self.plain(left), self.plain(right)
        out = self._new(left.rows, left.width + right.width)
        for part, column in ((left, 0), (right, left.width // heads)):
            self.launches.append(
                rowwise.copy_heads(part.data, 0, out, column, heads, part.width // heads)
            )
        return out

    def linear_heads(self, x: Operand, matrix: DeviceMatrix) -> Value:
        """As if every row had picked every expert, in order."""
        x, space, heads = self.plain(x), self._space, matrix.count
        rows = x.rows
        if heads not in space.every_head:
            each = torch.arange(heads, dtype=torch.int32, device=space.gpu.device)
            space.every_head[heads] = each.repeat(self._tokens.capacity, 1)
        picked = space.every_head[heads]
        tiles, unused = (
            self._tiles(rows, heads, heads),
            space.buffers.take(1, 1, torch.int32),
        )
        out, own_tiles = self._new(rows, heads * matrix.outputs), tiles._replace(picks_per_input=1)
        self.launches.append(experts.group(picked, rows, heads, tiles, unused))
        self._multiply(x, matrix, None, out.data, own_tiles)
        return out

    def soft_cap(self, x: Operand, cap: float) -> Value:
        x = self.plain(x)
        out = self._new(x.rows, x.width)
        self.launches.append(rowwise.soft_cap(x.data, cap, out))
        return out

    def scale_by_position(self, x: Operand, columns: int, beta: float, period: int) -> Value:
        x, positions = self.plain(x), self._space.packed.positions
        out = self._new(x.rows, x.width)
        self.launches.append(
            rowwise.scale_by_position(x.data, positions, columns, beta, period, out)
        )
        return out

    def add(self, left: Operand, right: Operand) -> Value:
        left, right = self.plain(left), self.plain(right)
        out = self._new(left.rows, left.width)
        self.launches.append(rowwise.scale_and_add(left, 1, right.data, out.data))
        return out

    def scale(self, x: Operand, factor: float) -> Value:
        x = self.plain(x)
        out = self._new(x.rows, x.width)
        self.launches.append(rowwise.scale_and_add(x, factor, None, out.data))
        return out

    def geglu(self, x: Operand) -> Value:
        x = self.plain(x)
        out = self._new(x.rows, x.width // 2, self._space.compute_dtype)
        self.launches.append(rowwise.geglu(x.data, out))
        return out

    def gate(self, x: Operand, gates: Operand, activation: Activation) -> Value:
        x, gates = self.plain(x), self.plain(gates)
        out = self._new(x.rows, x.width)
        self.launches.append(rowwise.gate(x.data, gates.data, activation, out))
        return out

    def block_conv(self, x: Operand, corrections: Operand, weights: Tensor) -> Value:
        x, corrections = self.plain(x), self.plain(corrections)
        out, earlier = self._new(x.rows, x.width), self._space.packed.rows_in_slot
        self.launches.append(rowwise.block_conv(x.data, corrections.data, weights, earlier, out))
        return out

    def short_conv(
        self,
        x: Operand,
        cache: CudaRecurrentCache,
        layer: int,
        weights: Tensor,
        activation: Activation,
    ) -> Value:
        x, layers = self.plain(x), range(layer, layer + 1)
        out, silu = self._new(x.rows, x.width), activation == "silu"
        self.launches.append(
            cache.conv_launch(
                self._space.steps, x.rows.bound, layers, x.data, weights, out.data, silu
            )
        )
        return out

    def gated_delta(
        self,
        qkv: Value,
        gates: Value,
        cache: CudaRecurrentCache,
        layer: int,
        rates: Tensor,
        biases: Tensor,
    ) -> Value:
        out = self._new(qkv.rows, cache.shape.value_heads * cache.shape.value_dim)
        place = self._space.steps, qkv.rows.bound, range(layer, layer + 1)
        self.launches.append(
            cache.delta_launch(*place, qkv.data, gates.data, rates, biases, out.data)
        )
        return out

    def output_rows(self, x: Operand) -> Value:
        x = self.plain(x)
        out, index = self._new(self._outputs, x.width, x.data.dtype), self._space.packed.output_rows
        self.launches.append(rowwise.copy(x.data, out.data, out.rows, index))
        return out

    def _multiply(
        self,
        x: Value,
        matrix: DeviceMatrix,
        added: Tensor | None,
        out: Tensor,
        tiles: matmul.ExpertTiles | None = None,
        glu: Glu | None = None,
    ) -> None:
        tuner, widened = self._space.tuner, self._space.gpu.compute_dtype
        picks = tiles.picks_per_input if tiles else 0
        use = Use(x.data.dtype, None if added is None else added.dtype, picks, glu)
        tiling = tuner.choose(matrix, use, x.rows.bound)
        self.launches.append(
            matmul.product(x, matrix, added, out, widened, tiling, tuner.meeting, tiles, glu)
        )

    def _tiles(self, rows: Rows, chosen: int, count: int) -> matmul.ExpertTiles:
        take = self._space.buffers.take
        room, bound = (
            experts.max_tiles(it * chosen, count, EXPERT_ROWS) for it in (rows.capacity, rows.bound)
        )
        return matmul.ExpertTiles(
            take(room, 1, torch.int32), take(room, EXPERT_ROWS, torch.int32), bound, chosen
        )

    def _new(self, rows: Rows, width: int, dtype: torch.dtype = torch.float32) -> Value:
        return Value(self._space.buffers.take(rows.capacity, width, dtype), rows)

    def _norm(self, x: Value, weights: Tensor, epsilon: float, dtype: torch.dtype) -> Value:
        out = self._new(x.rows, x.width, dtype)
        self.launches.append(rowwise.norm(x, weights, float(epsilon), out.data))
        return out

    def _store(
        self,
        packed: Packed,
        x: Operand,
        queries: Value | None,
        cache: DeviceCache,
        layer: int,
        stores: bool = True,
    ) -> None:
        """Also puts the leading columns in `queries`."""
        stored, entries = cache.entries[layer], packed.cache_entries
        if (sizes := cache.sizes(layer)) is None:
            given, leading = (
                x if isinstance(x, Rotated) else Rotated(x),
                queries.data if queries else None,
            )
            self.launches.append(rowwise.place(given, leading, stored if stores else None, entries))
            return
        x = self.plain(x)
        if queries:
            self.launches.append(int8_cache.turn(x, cache.shape.head_dim, queries))
        if stores:
            self.launches.append(int8_cache.store(x, stored, sizes, entries))

    def _listed_jobs(self, tile_tokens: int) -> Jobs:
        if tile_tokens not in self._jobs:
            take, most = self._space.buffers.take, self._tokens.capacity * attention.LANES.value
            jobs = Jobs(
                take(most, 2, torch.int32),
                take(1, 1, torch.int32),
                take(self._tokens.capacity, 1, torch.int32),
            )
            self.launches.append(attention.list_jobs(self._space.packed, tile_tokens, jobs))
            self._jobs[tile_tokens] = jobs
        return self._jobs[tile_tokens]
