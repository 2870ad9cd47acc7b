"""A step as Triton kernels, each pass one launch for any number of tensors. `gpu.py` is the only caller.

`table` is `Block.addresses`, and `chunks` has a (row, first element) pair for each program. bfloat16 is handled as
int16 bits, as in the CPU kernel, so that both round alike.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202  Triton takes an annotation as an argument's type on the device, and these are generic.

import triton
import triton.language as tl


@triton.jit
def _column(table, rows, row, column, start, NARROW: tl.constexpr, ALIGNED: tl.constexpr):
    address = tl.load(table + column * rows + row) + start * (2 if NARROW else 4)
    pointer = address.to(tl.pointer_type(tl.int16 if NARROW else tl.float32))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(pointer, at, size, NARROW: tl.constexpr):
    value = tl.load(pointer + at, mask=at < size, other=0)
    if NARROW:
        value = (value.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _store(pointer, at, size, value, dither, NARROW: tl.constexpr):
    if NARROW:
        value = ((value.to(tl.int32, bitcast=True) + ((dither >> 16) & 0xFFFF)) >> 16).to(tl.int16)
    tl.store(pointer + at, value, mask=at < size)


@triton.jit
def _place(table, chunks, ALIGNED: tl.constexpr, CHUNK: tl.constexpr):
    row, start = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    size = tl.minimum(tl.load(table + row) - start, CHUNK).to(tl.int32)
    if ALIGNED:
        size = size // 8 * 8  # no change, but it tells the compiler that whole vectors can be loaded
    return row, start, size


@triton.jit(do_not_specialize=["rows"])
def measure(
    table, rows, chunks, sums, NARROW: tl.constexpr, AVERAGED: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr
):
    row, start, size = _place(table, chunks, ALIGNED, CHUNK)
    at = tl.arange(0, CHUNK)
    g = _load(_column(table, rows, row, 2, start, NARROW, ALIGNED), at, size, NARROW)
    slope = 0.0
    if AVERAGED:
        w = _load(_column(table, rows, row, 1, start, NARROW, ALIGNED), at, size, NARROW)
        mean = _load(_column(table, rows, row, 5, start, NARROW, ALIGNED), at, size, NARROW)
        slope = tl.sum(g * (w - mean))
    tl.store(sums + tl.program_id(0), tl.sum(tl.abs(g)))
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), tl.sum(g * g))
    tl.store(sums + 2 * tl.num_programs(0) + tl.program_id(0), slope)


@triton.jit(do_not_specialize=["rows", "phase_w", "phase_m", "phase_v", "phase_mean"])
def update(
    table, rows, chunks, slopes, move,
    phase_w, phase_m, phase_v, phase_mean,
    NARROW: tl.constexpr, AVERAGED: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row, start, size = _place(table, chunks, ALIGNED, CHUNK)
    grad_factor = tl.load(move)  # Move.for_kernels
    beta1, rest1, beta2, rest2 = tl.load(move + 1), tl.load(move + 2), tl.load(move + 3), tl.load(move + 4)
    eps, keep, mean_weight = tl.load(move + 5), tl.load(move + 6), tl.load(move + 8)
    lr = tl.load(move + 7)
    at = tl.arange(0, CHUNK)
    w_at = _column(table, rows, row, 1, start, NARROW, ALIGNED)
    m_at = _column(table, rows, row, 3, start, NARROW, ALIGNED)
    v_at = _column(table, rows, row, 4, start, NARROW, ALIGNED)
    mean_at = _column(table, rows, row, 5, start, NARROW, ALIGNED)
    raw = _load(_column(table, rows, row, 2, start, NARROW, ALIGNED), at, size, NARROW)
    g, before = raw * grad_factor, _load(w_at, at, size, NARROW)
    m = beta1 * _load(m_at, at, size, NARROW) + rest1 * g
    v = beta2 * _load(v_at, at, size, NARROW) + rest2 * g * g
    w = keep * before - lr * m / (tl.sqrt(v) + eps)
    hashed = ((start // 2).to(tl.int32) + at // 2) * 0x2C1B3C6D
    hashed = (hashed ^ ((hashed >> 15) & 0x1FFFF)) * 0x297A2D39
    if AVERAGED:
        mean = _load(mean_at, at, size, NARROW)
        tl.store(slopes + tl.program_id(0), tl.sum(raw * (before - mean)))
        _store(mean_at, at, size, mean + mean_weight * (w - mean), hashed + phase_mean, NARROW)
    _store(w_at, at, size, w, hashed + phase_w, NARROW)
    _store(m_at, at, size, m, hashed + phase_m, NARROW)
    _store(v_at, at, size, v, hashed + phase_v, NARROW)
