"""Torch's operations on batches of bounded size: stacks of small tensors of one shape, and pieces of large ones.

That keeps a batch in the CPU's cache from one operation to the next, and every temporary tensor small.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hf_emonavi.optim import rounding
from hf_emonavi.optim.backends.reference import rows_and_columns, total
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.directions import Adam, Factored, SoftSign, Stacks
from hf_emonavi.optim.move import Move, slope

PATH = "fused"
CPU_BATCH, DEVICE_BATCH = 2**18, 2**23  # elements
HAS_FUSED_ADAM = {"cpu", "cuda"}  # which a flag on the device can stop

Columns = dict[str, list[Tensor]]
Piece = tuple[int, Columns]  # with the index of the element that it starts at


def accepts(block: Block) -> bool:
    return block.dense


def _limit(like: Tensor) -> int:
    return CPU_BATCH if like.is_cpu else DEVICE_BATCH


def _batches(columns: Columns, width: Callable[[torch.Size], int] = lambda _: 1) -> Iterator[list[Piece]]:
    """Each is the pieces of some tensors. A large tensor is cut between its rows, which are `width` long."""
    alike: dict[torch.Size, list[int]] = {}
    for row, grad in enumerate(columns["grad"]):
        alike.setdefault(grad.shape, []).append(row)
    limit = _limit(columns["grad"][0])
    for shape, rows in alike.items():
        if count := limit // max(shape.numel(), 1):
            for first in range(0, len(rows), count):
                chosen = rows[first : first + count]
                yield [(0, {key: [column[row] for row in chosen] for key, column in columns.items()})]
            continue
        height = max(limit // width(shape), 1)
        for row in rows:
            lengths = {key: height if key == "row" else height * width(shape) for key in columns.keys() - {"column"}}
            cuts = {key: columns[key][row].view(-1).split(length) for key, length in lengths.items()}
            shared = {"column": [columns["column"][row]]} if "column" in columns else {}
            yield [
                (number * lengths["grad"], {key: [cut[number]] for key, cut in cuts.items()} | shared)
                for number in range(len(cuts["grad"]))
            ]


class _Room:
    """Space that every batch uses again. On a CPU, a new tensor for each would cost more than the arithmetic."""

    def __init__(self, block: Block) -> None:
        like = block.weights[0]
        self.dtype, self.device, self._kept = rounding.wide_type(like.dtype), like.device, dict[str, Tensor]()

    def spare(self, key: str, size: int) -> Tensor:
        if key not in self._kept or len(self._kept[key]) < size:
            self._kept[key] = torch.empty(size, dtype=self.dtype, device=self.device)
        return self._kept[key][:size]

    def flat(self, key: str, tensors: list[Tensor]) -> Tensor:
        """The tensors end to end, in the precision of the arithmetic. A lone one that has it is not copied."""
        like = tensors[0]
        if len(tensors) == 1:
            like = like if like.ndim == 1 else like.view(-1)
            return like if like.dtype == self.dtype else self.spare(key, like.numel()).copy_(like)
        room = self.spare(key, len(tensors) * like.numel())
        if like.dtype != self.dtype or not like.ndim:
            return room.copy_(torch.stack(tensors).view(-1))
        torch.cat(tensors, out=room.view(len(tensors) * len(like), *like.shape[1:]))
        return room


def measure(block: Block) -> Tensor:
    room, sums = _Room(block), []
    for pieces in _batches({"grad": block.grads}):
        for _, piece in pieces:
            g = room.flat("grad", piece["grad"])
            # The 1-norm is not vectorised on a CPU.
            l1 = torch.abs(g, out=room.spare("abs", g.numel())).sum() if g.is_cpu else torch.linalg.vector_norm(g, 1)
            sums += [l1, g.dot(g)]
    return torch.stack(sums).view(-1, 2).sum(0, dtype=rounding.widest(room.device))


def update(block: Block, move: Move) -> Tensor:
    room, columns = _Room(block), block.columns(move.buffers)
    plain = isinstance(move.direction, Adam) and move.direction.in_kernels and not move.direction.least
    way = _adam if plain and room.device.type in HAS_FUSED_ADAM else _by_formulas
    return total(list(way(columns, room, rounding.Dither(move.step, room.device), move)))


def _by_formulas(columns: Columns, room: _Room, dither: rounding.Dither, move: Move) -> Iterator[Tensor]:
    row_key = "row" if isinstance(move.direction, Factored) else "grad"

    def stacks(piece: Columns) -> Stacks:
        count, rows = len(piece["grad"]), piece[row_key][0].numel()
        flat = {key: room.flat(key, tensors) for key, tensors in piece.items()}
        heights = {key: 1 if key == "column" else rows for key in flat}
        return {key: x.view(count, heights[key], len(x) // count // max(heights[key], 1)) for key, x in flat.items()}

    needs_totals = isinstance(move.direction, Factored | SoftSign)
    for pieces in _batches(columns, lambda shape: rows_and_columns(shape, move)[1]):
        rows = sum(piece[row_key][0].numel() for _, piece in pieces)
        whole: Stacks = {}
        for _, piece in pieces if needs_totals and len(pieces) > 1 else ():
            whole = {key: x + whole.get(key, 0) for key, x in move.totals(stacks(piece), rows).items()}
        for start, piece in pieces:
            held = stacks(piece)
            yield slope(held)
            for key, value in move.update(held, whole).items():
                if key != "column" or start == pieces[-1][0]:  # which every piece reads
                    dither.write(piece[key], value, key, start)


def _adam(columns: Columns, room: _Room, dither: rounding.Dither, move: Move) -> Iterator[Tensor]:
    (lr, eps), (beta1, beta2) = move.folded(), move.direction.betas
    first, second = move.buffers[:2]
    in_place = columns["weight"][0].dtype == room.dtype and move.taken is None
    taken, vetoed = (1.0, None) if move.taken is None else (move.taken.to(room.dtype), (~move.taken).float())
    unscale = 1 / move.divisor
    # The kernel corrects the moments' bias from a step count. With one this high it leaves that to `Move.folded`.
    never = torch.full((), 1e30, dtype=torch.float32, device=room.device)
    for start, piece in (piece for pieces in _batches(columns) for piece in pieces):
        read = ("grad", "weight", "average") if "average" in piece else ("grad",)
        flat = {key: room.flat(key, piece[key]) for key in (read if in_place else piece)}
        yield slope(flat)
        g = flat.pop("grad")
        if move.taken is not None or unscale != 1:
            g.mul_(unscale)
        held = piece if in_place else {key: [x] for key, x in flat.items()}
        grads = g.view(len(held["weight"]), *held["weight"][0].shape).unbind()
        if move.keep != 1 and not lr:  # the kernel's rate scales the decay too, but our gain must not
            torch._foreach_mul_(held["weight"], move.keep**taken)
        torch._fused_adamw_(
            held["weight"],
            grads,
            held.get(first, grads),  # with β₁ = 0 the first moment is the gradient
            held[second],
            [],
            [never] * len(grads),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=(1 - move.keep) / lr if lr else 0.0,
            eps=eps,
            amsgrad=False,
            maximize=False,
            found_inf=vetoed,
        )
        if "average" in held and in_place:
            torch._foreach_lerp_(held["average"], held["weight"], move.average_weight)
            if move.momentum:
                torch._foreach_lerp_(held["weight"], held["average"], -move.momentum)
        elif "average" in held:
            flat["average"].lerp_(flat["weight"], taken * move.average_weight)
            if move.momentum:
                flat["weight"].lerp_(flat["average"], taken * -move.momentum)
        for key in () if in_place else flat:
            dither.write(piece[key], flat[key], key, start)
