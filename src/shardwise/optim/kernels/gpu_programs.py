"""Triton kernels that work on many tensors in one launch. Their arithmetic is that of `cpu`.

`table` has a row for each job: its size, the number of its first program, and its operands' addresses. `owners` gives
each program's row. A format is float32, float16, int16 for the bits of bf16, or None for an operand that is absent.
"""

import triton
import triton.language as tl

SPAN = tl.constexpr(1 << 15)
"""The elements of one program, which it takes a block at a time."""
BLOCK = tl.constexpr(1 << 10)
SCALARS = tl.constexpr(9)


@triton.jit
def _own_span(owners: tl.tensor, table: tl.tensor, operands: tl.constexpr) -> tuple[tl.tensor, ...]:
    job = tl.load(owners + tl.program_id(0))
    row = table + job * (2 + operands)
    start = (tl.program_id(0) - tl.load(row + 1)) * SPAN
    return job, row + 2, start, tl.minimum(tl.load(row) - start, SPAN).to(tl.int32)


@triton.jit
def _pointer(address: tl.tensor, start: tl.tensor, kind: tl.constexpr, aligned: tl.constexpr) -> tl.tensor:
    if kind is None:
        pointer = address
    else:
        pointer = tl.load(address).to(tl.pointer_type(kind)) + start
        if aligned:
            pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _widen(stored: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True) if kind == tl.int16 else stored.to(tl.float32)


@triton.jit
def _narrow(value: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == tl.int16:  # by hand, since Triton's interpreter would truncate where a GPU rounds
        bits = value.to(tl.int32, bitcast=True)
        stored = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        stored = value.to(kind)
    return stored


@triton.jit
def _load(pointer: tl.tensor, at: tl.tensor, inside: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    return _widen(tl.load(pointer + at, inside, 0), kind)


@triton.jit
def sum_of_squares(
    owners: tl.tensor, table: tl.tensor, sums: tl.tensor, kind: tl.constexpr, aligned: tl.constexpr
) -> None:
    _, addresses, start, count = _own_span(owners, table, 1)
    values, total, done = _pointer(addresses, start, kind, aligned), tl.zeros([BLOCK], tl.float64), 0
    while done + BLOCK <= count:  # only loads that need no mask are wide
        value = _widen(tl.load(values + tl.multiple_of(done, BLOCK) + tl.arange(0, BLOCK)), kind).to(tl.float64)
        total += value * value
        done += BLOCK
    at = done + tl.arange(0, BLOCK)
    value = _load(values, at, at < count, kind).to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(total + value * value))


@triton.jit
def _rule(
    weight: tl.tensor, grad: tl.tensor, first: tl.tensor, second: tl.tensor, scalars: tl.tensor, rule: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The scalars come in the order of their classes in `algorithms`."""
    grad = grad * tl.load(scalars)
    if rule != "Lion":
        l2 = tl.load(scalars + 1)
        grad = tl.where(l2 != 0, grad + l2 * weight, grad)  # 0 x infinity would be NaN
    if rule == "Adam":
        first += tl.load(scalars + 3) * (grad - first)
        second = tl.load(scalars + 4) * second + tl.load(scalars + 5) * grad * grad
        root = tl.div_rn(tl.sqrt_rn(second), tl.load(scalars + 7)) + tl.load(scalars + 8)
        weight = weight * tl.load(scalars + 2) - tl.div_rn(tl.load(scalars + 6) * first, root)
    elif rule == "Adagrad":
        first += grad * grad
        weight -= tl.div_rn(tl.load(scalars + 2) * grad, tl.sqrt_rn(first) + tl.load(scalars + 3))
    elif rule == "SGD":
        momentum = tl.load(scalars + 3)
        first = momentum * first + tl.load(scalars + 4) * grad
        step = tl.where(tl.load(scalars + 5) != 0, grad + momentum * first, first)
        weight -= tl.load(scalars + 2) * tl.where(momentum != 0, step, grad)
    else:
        blend = tl.load(scalars + 3) * first + tl.load(scalars + 4) * grad
        first = tl.load(scalars + 5) * first + tl.load(scalars + 6) * grad
        sign = (blend > 0).to(tl.float32) - (blend < 0).to(tl.float32)
        weight = weight * tl.load(scalars + 1) - tl.load(scalars + 2) * sign
    return weight, first, second


@triton.jit
def _update_block(
    pointers: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    scalars: tl.tensor,
    rule: tl.constexpr,
    master_kind: tl.constexpr,
    mirror_kind: tl.constexpr,
    gradient_kind: tl.constexpr,
    first_kind: tl.constexpr,
    second_kind: tl.constexpr,
    adopts_edits: tl.constexpr,
) -> None:
    master, mirror, gradient, firsts, seconds = pointers
    weight = _load(master, at, inside, master_kind)
    if adopts_edits:
        seen = tl.load(mirror + at, inside, 0)
        weight = tl.where(_narrow(weight, mirror_kind) == seen, weight, _widen(seen, mirror_kind))
    first = tl.zeros_like(weight) if first_kind is None else _load(firsts, at, inside, first_kind)
    second = first if second_kind is None else _load(seconds, at, inside, second_kind)
    weight, first, second = _rule(weight, _load(gradient, at, inside, gradient_kind), first, second, scalars, rule)
    tl.store(master + at, _narrow(weight, master_kind), inside)
    if mirror_kind is not None:
        tl.store(mirror + at, _narrow(weight, mirror_kind), inside)
    if first_kind is not None:
        tl.store(firsts + at, _narrow(first, first_kind), inside)
    if second_kind is not None:
        tl.store(seconds + at, _narrow(second, second_kind), inside)


@triton.jit
def update(
    owners: tl.tensor,
    table: tl.tensor,
    all_scalars: tl.tensor,
    rule: tl.constexpr,
    master: tl.constexpr,
    mirror: tl.constexpr,
    gradient: tl.constexpr,
    first: tl.constexpr,
    second: tl.constexpr,
    adopts_edits: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    job, addresses, start, count = _own_span(owners, table, 5)
    pointers = (
        _pointer(addresses, start, master, aligned),
        _pointer(addresses + 1, start, mirror, aligned),
        _pointer(addresses + 2, start, gradient, aligned),
        _pointer(addresses + 3, start, first, aligned),
        _pointer(addresses + 4, start, second, aligned),
    )
    scalars, whole, done = all_scalars + job * SCALARS, tl.full([BLOCK], True, tl.int1), 0
    while done + BLOCK <= count:
        at = tl.multiple_of(done, BLOCK) + tl.arange(0, BLOCK)
        _update_block(pointers, at, whole, scalars, rule, master, mirror, gradient, first, second, adopts_edits)
        done += BLOCK
    if done < count:
        at = done + tl.arange(0, BLOCK)
        _update_block(pointers, at, at < count, scalars, rule, master, mirror, gradient, first, second, adopts_edits)
