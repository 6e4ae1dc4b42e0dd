"""Attention, one head at a time in the cache. No matrix of scores is ever stored: the backward pass makes it again.

P = softmax(scale * Q @ K.T)      O = P @ V
dV = P.T @ dO      dS = scale * P * (dO @ V.T - rowsum(P * (dO @ V.T)))      dQ = dS @ K      dK = dS.T @ Q
"""

from typing import Any, NamedTuple

from . import prefetch, weights
from .elementary import bounded_exp
from .formulas import Block
from .jit import Code, Count, Kernel, Real, Worker, float_bits
from .matmul import Product, matmul, pair_columns, pair_rows
from .ports import Maps, Port, opened, pitch_for
from .program import Phase, Scratch, workers_for
from .rows import largest_of
from .scalars import blocks, loop, parts
from .target import current
from .vectors import Pointer, sum_over

QUERIES_AT_ONCE = 72


class Heads(NamedTuple):
    """Queries, keys and values are rows of `heads * width` channels."""

    images: Count
    heads: Count
    queries: Count
    keys: Count
    width: Count


class _Memory(NamedTuple):
    """Offsets in a worker's scratch memory."""

    queue: Count
    turned: Count
    q: Count
    out: Count
    d_out: Count
    p: Count
    d_p: Count
    k: Count
    v: Count
    d_k: Count
    d_v: Count
    k_turned: Count
    v_turned: Count
    rounded_a: Count
    rounded_b: Count


class _Job(NamedTuple):
    shape: Heads
    q: Port
    k: Port
    v: Port
    d_out: Port
    sink: Port  # backward, it has the channels of dQ, then of dK, then of dV
    multiply: Code
    pack: Code
    scale: Real
    pitch: Count
    score_pitch: Count
    memory: _Memory


class _Matrix(NamedTuple):
    values: Pointer
    row_step: Any
    column_step: Any = 1

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.values, self.column_step, self.row_step)


def _softmax(job: _Job, row: Pointer) -> None:
    keys, lanes = job.shape.keys, current().lanes
    largest = largest_of(keys, row)

    def raised(key: Any) -> Any:
        row.store(key, value := bounded_exp((row.load(key) - largest) * job.scale))
        return value

    share = 1 / sum_over(keys, raised)
    for key in loop(0, keys, lanes):
        row.store(key, row.load(key) * share)


def _softmax_backward(job: _Job, p: Pointer, d_p: Pointer) -> None:
    along = sum_over(job.shape.keys, lambda key: p.load(key) * d_p.load(key))
    for key in loop(0, job.shape.keys, current().lanes):
        d_p.store(key, (d_p.load(key) - along) * p.load(key) * job.scale)


@Kernel
def _attend(job: _Job, worker: Worker, *, backward: bool, bf16: bool) -> None:
    images, heads, queries, keys, width = job.shape
    at = _Memory(*(worker.scratch + offset for offset in job.memory))
    q, out, d_out, k, v, d_k, d_v = (
        _Matrix(x, job.pitch) for x in (at.q, at.out, at.d_out, at.k, at.v, at.d_k, at.d_v)
    )
    p, d_p, k_turned, v_turned = (_Matrix(x, job.score_pitch) for x in (at.p, at.d_p, at.k_turned, at.v_turned))
    queue = prefetch.new_queue(at.queue)

    def multiply(a: _Matrix, b: _Matrix, c: _Matrix, rows: Any, depth: Any, columns: Any, adds: Any = 0) -> None:
        if bf16:
            left, right = at.rounded_a, at.rounded_b
            pair_rows(b.values, b.row_step, depth, columns, right, b.row_step)
            if isinstance(a.row_step, int):  # transposed, so its depth runs down its rows
                pair_rows(a.values, a.column_step, depth, rows, left, a.column_step)
            else:
                pair_columns(a.values, a.row_step, rows, depth, left, a.row_step)
            a, b, depth = a._replace(values=left), b._replace(values=right), parts(depth, 2)
        job.multiply(
            Product(*a, b.values, b.row_step, c.values, c.row_step, rows, columns, depth, adds, queue, c.values)
        )

    def turn(source: _Matrix, target: _Matrix) -> None:
        layout = weights.Layout(1, job.pitch, 1, 1, 0, 1, 1, 1, 1)
        job.pack(layout, weights.Transfer(source.values, width, keys, at.turned, target.values, 0, job.score_pitch))

    for item in loop(*worker.share(images * heads)):
        image, channel = item // heads, item % heads * width

        def move(port: Port, matrix: _Matrix, first: Any, rows: Any, part: int = 0) -> None:
            port.move(
                worker.number, Block(first, rows, channel + part * heads * width, width, matrix.values, job.pitch)
            )

        move(job.k, k, image * keys, keys)
        move(job.v, v, image * keys, keys)
        turn(k, k_turned)
        if backward:
            turn(v, v_turned)
        for start, count in blocks(0, queries, parts(queries, parts(queries, QUERIES_AT_ONCE))):
            first = image * queries + start
            move(job.q, q, first, count)
            multiply(q, k_turned, p, count, width, keys)
            for row in loop(count):
                _softmax(job, at.p + row * job.score_pitch)
            if backward:
                move(job.d_out, d_out, first, count)
                multiply(p.transposed, d_out, d_v, keys, count, width, start)
                multiply(d_out, v_turned, d_p, count, width, keys)
                for row in loop(count):
                    _softmax_backward(job, at.p + row * job.score_pitch, at.d_p + row * job.score_pitch)
                multiply(d_p.transposed, q, d_k, keys, count, width, start)
            multiply(d_p if backward else p, k if backward else v, out, count, keys, width)
            move(job.sink, out, first, count)
        if backward:
            move(job.sink, d_k, image * keys, keys, 1)
            move(job.sink, d_v, image * keys, keys, 2)


def attend(phase: Phase, shape: Heads, scale: float, sources: list[Maps], sink: Maps, bf16: bool) -> None:
    """The sources are Q, K and V, and for the backward pass dO. `scale` must be positive."""
    pitch, score_pitch, scratch = pitch_for(shape.width), pitch_for(shape.keys), Scratch()
    turned_size = (shape.width + current().lanes) * score_pitch
    bf16 = bf16 and current().bf16_dot
    rounded_size = max(QUERIES_AT_ONCE * max(pitch, score_pitch), shape.keys * pitch, turned_size) if bf16 else 0
    sizes = [prefetch.QUEUE_FLOATS, turned_size, *[QUERIES_AT_ONCE * pitch] * 3, *[QUERIES_AT_ONCE * score_pitch] * 2]
    memory = _Memory(
        *map(scratch.take, [*sizes, *[shape.keys * pitch] * 4, turned_size, turned_size, rounded_size, rounded_size])
    )
    items = shape.images * shape.heads
    workers = workers_for(items * shape.queries * shape.keys, items)
    with opened(phase, sink, workers) as ports:
        q, k, v, d_out = (ports.port(maps) for maps in [*sources, None][:4])
        job = _Job(
            shape=shape,
            q=q,
            k=k,
            v=v,
            d_out=d_out,
            sink=ports.port(sink),
            multiply=matmul(bf16=bf16),
            pack=weights.pack(innermost=weights.Innermost.TAPS_THEN_SOURCES, scheme=None),
            scale=float_bits(scale),
            pitch=pitch,
            score_pitch=score_pitch,
            memory=memory,
        )
        phase.launch(_attend(backward=len(sources) == 4, bf16=bf16), job, workers, scratch)
