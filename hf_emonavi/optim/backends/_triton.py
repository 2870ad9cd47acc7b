"""The two sweeps as Triton kernels, each one launch for any number of tensors. `gpu.py` is the only caller.

`table` is `Block.table`. bfloat16 is handled as int16 bits, as in the CPU kernel, so that both round alike.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202  Triton takes an annotation as an argument's type on the device, and these are generic.

import triton
import triton.language as tl


@triton.jit
def _place(table, chunks, CHUNK: tl.constexpr):
    row = tl.load(chunks + 2 * tl.program_id(0))
    start = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int64) * CHUNK
    return table + row, start, tl.minimum(tl.load(table + row) - start, CHUNK).to(tl.int32)


@triton.jit
def _chunk(entry, start, size, NARROW: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr):
    """The pointers into a tensor, and which of them are to be used: none, for a buffer that is absent."""
    address = tl.load(entry)
    pointer = (address + start * (2 if NARROW else 4)).to(tl.pointer_type(tl.int16 if NARROW else tl.float32))
    size = tl.where(address == 0, 0, size)
    if ALIGNED:  # no change, but it tells the compiler that whole vectors can be loaded
        pointer = tl.multiple_of(pointer, 16)
        size = size // 8 * 8
    return pointer + tl.arange(0, CHUNK), tl.arange(0, CHUNK) < size


@triton.jit
def _load(pointers, used, OTHER: tl.constexpr, NARROW: tl.constexpr):
    if NARROW:
        value = (tl.load(pointers, used, OTHER * 0x3F80).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = tl.load(pointers, used, OTHER)
    return value


@triton.jit
def _store(pointers, used, value, dither, NARROW: tl.constexpr):
    if NARROW:
        value = ((value.to(tl.int32, bitcast=True) + ((dither >> 16) & 0xFFFF)) >> 16).to(tl.int16)
    tl.store(pointers, value, used)


@triton.jit(do_not_specialize=["rows"])
def measure(table, rows, chunks, sums, NARROW: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr):
    entry, start, size = _place(table, chunks, CHUNK)
    g_at, used = _chunk(entry + rows, start, size, NARROW, ALIGNED, CHUNK)
    g = _load(g_at, used, 0, NARROW)
    tl.store(sums + tl.program_id(0), tl.sum(tl.abs(g)))
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), tl.sum(g * g))


@triton.jit(do_not_specialize=["rows", "phase_w", "phase_m", "phase_v", "phase_mean"])
def update(
    table, rows, chunks, slopes, divisor_at,
    beta1, rest1, beta2, rest2, eps, keep, lr, mean_weight, momentum, least,
    phase_w, phase_m, phase_v, phase_mean,
    NARROW: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    entry, start, size = _place(table, chunks, CHUNK)
    divisor = tl.load(divisor_at).to(tl.float32)
    size = tl.where(divisor < float("inf"), size, 0)  # a vetoed step reads and writes nothing
    g_at, used = _chunk(entry + rows, start, size, NARROW, ALIGNED, CHUNK)
    w_at, _ = _chunk(entry + 2 * rows, start, size, NARROW, ALIGNED, CHUNK)
    m_at, has_m = _chunk(entry + 3 * rows, start, size, NARROW, ALIGNED, CHUNK)
    v_at, has_v = _chunk(entry + 4 * rows, start, size, NARROW, ALIGNED, CHUNK)
    mean_at, has_mean = _chunk(entry + 5 * rows, start, size, NARROW, ALIGNED, CHUNK)
    raw, before = _load(g_at, used, 0, NARROW), _load(w_at, used, 0, NARROW)
    mean = _load(mean_at, has_mean, 0, NARROW)
    g = raw * (1 / divisor)
    m = beta1 * _load(m_at, has_m, 1, NARROW) + rest1 * g
    v = beta2 * _load(v_at, has_v, 1, NARROW) + rest2 * g * g
    w = keep * before - tl.where(tl.abs(g) < least, 0.0, lr * m / (tl.sqrt(v) + eps))
    moved = mean + mean_weight * (w - mean)
    hashed = (((start // 2).to(tl.int32) + tl.arange(0, CHUNK) // 2) & 0x7FFF) * 0x2C1B3C6D
    hashed = (hashed ^ ((hashed >> 15) & 0x1FFFF)) * 0x297A2D39
    _store(w_at, used, w + momentum * (w - moved), hashed + phase_w, NARROW)
    _store(m_at, has_m, m, hashed + phase_m, NARROW)
    _store(v_at, has_v, v, hashed + phase_v, NARROW)
    _store(mean_at, has_mean, moved, hashed + phase_mean, NARROW)
    tl.store(slopes + tl.program_id(0), tl.sum(tl.where(has_mean, raw * (before - mean), 0.0)))
