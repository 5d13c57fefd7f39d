"""The routed experts for a few tokens, in Triton. The time goes on reading weights, so nothing is sorted.

A program streams a slice of one expert's matrix past a tile of all the tokens, masked to those that chose it; the
tensor cores' spare rows cost nothing. If no token did, it reads no weight.
"""

import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.decode.reference import ExpertWeights
from k3lab.ops.experts import routed_experts
from k3lab.ops.glu.kernels import activate

BLOCK_ROWS = tl.constexpr(64)
BLOCK_COLUMNS = tl.constexpr(64)
MAX_ROWS = 256  # Beyond this the spare rows cost more than sorting the tokens does.


@triton.jit
def _locate(
    experts: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr, BLOCK_TOP_K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert, columns and rows; which of those chose it; and their index among all the choices."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column, expert = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), tl.program_id(2)
    place = tl.arange(0, BLOCK_TOP_K)[None, :]
    choices = row[:, None] * TOP_K + place
    chosen = tl.load(experts + choices, (row[:, None] < rows) & (place < TOP_K), -1)
    choice = tl.max(tl.where(chosen == expert, choices, -1), 1)
    return expert.to(tl.int64), column, row, choice >= 0, choice


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit(do_not_specialize=["rows"])
def step_expert_hidden(
    x: tl.tensor, experts: tl.tensor, shares: tl.tensor, gate_proj: tl.tensor, up_proj: tl.tensor, hidden: tl.tensor,
    rows: tl.tensor, STRIDE: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK_TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, unit, row, chose, choice = _locate(experts, rows, TOP_K, BLOCK_TOP_K)
    if tl.max(choice) < 0:
        return
    inner, is_unit = tl.arange(0, BLOCK), unit[None, :] < HIDDEN
    within = expert * (HIDDEN * WIDTH) + (unit[None, :] * WIDTH + inner[:, None])
    share = tl.load(shares + choice, chose, 0.0)
    gate = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    up = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        inside = (first + inner < WIDTH) | (WIDTH % BLOCK == 0)
        tokens = tl.load(x + first + (row[:, None] * STRIDE + inner[None, :]), chose[:, None] & inside[None, :], 0.0)
        gate = _dot(tokens, tl.load(gate_proj + first + within, inside[:, None] & is_unit, 0.0), gate)
        up = _dot(tokens, tl.load(up_proj + first + within, inside[:, None] & is_unit, 0.0), up)
    activated = activate(gate, up, GATE_CAP, UP_CAP, x.dtype.element_ty)[0] * share[:, None]
    tl.store(hidden + choice[:, None] * HIDDEN + unit[None, :], activated, chose[:, None] & is_unit)


@triton.jit(do_not_specialize=["rows"])
def step_expert_output(
    hidden: tl.tensor, experts: tl.tensor, down_proj: tl.tensor, outputs: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK_TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, column, _, chose, choice = _locate(experts, rows, TOP_K, BLOCK_TOP_K)
    if tl.max(choice) < 0:
        return
    inner, is_column = tl.arange(0, BLOCK), column[None, :] < WIDTH
    within = expert * (HIDDEN * WIDTH) + (column[None, :] * HIDDEN + inner[:, None])
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, HIDDEN, BLOCK):
        inside = (first + inner < HIDDEN) | (HIDDEN % BLOCK == 0)
        units = hidden + first + (choice[:, None] * HIDDEN + inner[None, :])
        matrix = tl.load(down_proj + first + within, inside[:, None] & is_column, 0.0)
        total = _dot(tl.load(units, chose[:, None] & inside[None, :], 0.0), matrix, total)
    tl.store(outputs + choice[:, None] * WIDTH + column[None, :], total, chose[:, None] & is_column)


@triton.jit
def join_experts(
    outputs: tl.tensor, gain: tl.tensor | None, shared: tl.tensor, out: tl.tensor, eps: tl.tensor,
    STRIDE: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr, UNITS: tl.constexpr, PARTS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program sums and normalises its experts' outputs; the others activate the shared units."""
    row, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if job == 0:
        column = tl.arange(0, BLOCK_WIDTH)
        total = tl.zeros((BLOCK_WIDTH,), tl.float32)
        for part in tl.static_range(PARTS):
            total += tl.load(outputs + (row * PARTS + part) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        if gain is not None:
            gains = tl.load(gain + column, column < WIDTH, 0.0).to(tl.float32)
            total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gains
        tl.store(out + row * (WIDTH + UNITS) + column, total, column < WIDTH)
    else:
        unit = (job - 1) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)
        gate = tl.load(shared + row * STRIDE + unit, unit < UNITS, 0.0)
        up = tl.load(shared + row * STRIDE + UNITS + unit, unit < UNITS, 0.0)
        activated = activate(gate, up, GATE_CAP, UP_CAP, out.dtype.element_ty)[0]
        tl.store(out + row * (WIDTH + UNITS) + WIDTH + unit, activated, unit < UNITS)


def step_experts(x: Tensor, experts: Tensor, shares: Tensor, weights: ExpertWeights, shared: Tensor) -> Tensor:
    (rows, width), units, block_units = x.shape, shared.shape[1] // 2, 512
    if rows <= MAX_ROWS:
        outputs = _each_choice(x, experts.contiguous(), shares.contiguous(), weights)
    else:
        outputs = routed_experts(x, experts, shares, *weights[:3], weights.caps)[:, None]
    out = x.new_empty(rows, width + units)
    join_experts[(rows, 1 + triton.cdiv(units, block_units))](
        outputs, weights.gain, shared, out, weights.eps, shared.stride(0), *(weights.caps or (None, None)),
        width, units, outputs.shape[1], triton.next_power_of_2(width), block_units,
    )  # fmt: skip
    return out


def _each_choice(x: Tensor, experts: Tensor, shares: Tensor, weights: ExpertWeights) -> Tensor:
    """[rows, k, width]: each chosen expert's weighted output."""
    (rows, top_k), (count, units, width) = experts.shape, weights.gate_proj.shape
    hidden, outputs = x.new_empty(rows, top_k, units), x.new_empty(rows, top_k, width)
    # Three stages of 128-byte rows let three or four programs share a multiprocessor, and hide each other's start.
    sizes = width, units, top_k, triton.next_power_of_2(top_k), 128 // x.element_size()
    row_blocks = triton.cdiv(rows, BLOCK_ROWS.value)
    step_expert_hidden[(row_blocks, triton.cdiv(units, BLOCK_COLUMNS.value), count)](
        x, experts, shares, weights.gate_proj, weights.up_proj, hidden, rows, x.stride(0),
        *(weights.caps or (None, None)), *sizes, num_stages=3,
    )  # fmt: skip
    step_expert_output[(row_blocks, triton.cdiv(width, BLOCK_COLUMNS.value), count)](
        hidden, experts, weights.down_proj, outputs, rows, *sizes, num_stages=3
    )
    return outputs
