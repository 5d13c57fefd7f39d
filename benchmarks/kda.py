"""KDA against the peer's: kernel time, and errors against float64 on the same inputs.

Usage: python -m benchmarks.kda
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from fla.ops.kda import chunk_kda
from torch import Tensor

from benchmarks import peers
from k3lab.ops.dispatch import use_kernels
from k3lab.ops.documents import Documents
from k3lab.ops.kda import kda

SHAPES = [(8, 4096, 8), (1, 65536, 8), (1, 8192, 96)]  # Documents, their length, heads.
CHECKED_SHAPE = (2, 2048, 8)
RESULTS = ["output", "dq", "dk", "dv", "ddecay", "dbeta", "dA_log", "ddt_bias"]
# The mean of dt_bias in each case but "random", which has the timed inputs.
DECAY_BIASES = {"initial decay": -4.5, "weakest decay": -12.0, "strongest decay": 5.0, "parallel keys": -10.0}


def make_inputs(batch: int, length: int, heads: int) -> list[Tensor]:
    per_channel = [peers.leaf(batch * length, heads, peers.HEAD_DIM) for _ in range(4)]
    parameters = [peers.leaf(size, dtype=torch.float32) for size in (heads, heads * peers.HEAD_DIM)]
    return [*per_channel, peers.leaf(batch * length, heads), *parameters]


@torch.no_grad()
def case_inputs(case: str) -> list[Tensor]:
    torch.manual_seed(0)
    _, k, _, _, beta_logits, A_log, dt_bias = inputs = make_inputs(*CHECKED_SHAPE)
    if case in DECAY_BIASES:
        A_log *= 0.1
        dt_bias += DECAY_BIASES[case]
    if case == "parallel keys":
        k.copy_(k[:1] + 0.05 * k)
        beta_logits += 4
    return inputs


def ours(documents: Documents, *inputs: Tensor) -> Tensor:
    return kda(*inputs, documents=documents, lower_bound=-5.0)[0]


def peer(documents: Documents, *inputs: Tensor) -> Tensor:
    *per_token, A_log, dt_bias = inputs
    out, _ = chunk_kda(
        *(x.unflatten(0, (len(documents), -1)) for x in per_token),
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=-5.0,
        safe_gate=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
    )
    return out.flatten(0, 1)


def both_ways(
    side: Callable[..., Tensor], documents: Documents, inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    out = side(documents, *inputs)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def errors() -> dict[str, dict[str, tuple[float, ...]]]:
    """For each case and result, our relative error against float64 and the peer's."""
    batch, length, _ = CHECKED_SHAPE
    documents, table = Documents.from_lengths([length] * batch, "cuda"), {}
    for case in ["random", *DECAY_BIASES]:
        inputs = case_inputs(case)
        grad = torch.randn_like(inputs[0])
        with use_kernels("torch"):
            expected = both_ways(ours, documents, [x.double() for x in inputs], grad.double())
        sides = [both_ways(side, documents, inputs, grad) for side in (ours, peer)]
        table[case] = {
            name: tuple(((result - exact).norm() / exact.norm()).item() for result in results)
            for name, exact, *results in zip(RESULTS, expected, *sides, strict=True)
        }
    return table


def compare(
    batch: int, length: int, heads: int, bytes_per_s: float = 3.0e12, flops_per_s: float = 798e12
) -> tuple[float, float, float]:
    """Milliseconds for forward plus backward: ours, the peer's, and the least that the card's two rates allow."""
    inputs, documents = make_inputs(batch, length, heads), Documents.from_lengths([length] * batch, "cuda")
    grad = torch.randn_like(inputs[0])
    ours_ms, peer_ms = (peers.kernel_ms(partial(both_ways, side, documents, inputs, grad)) for side in (ours, peer))
    # Forward reads q, k, v and the decay and writes the output; backward reads five tensors and writes four.
    least_bytes = (5 + 9) * grad.nbytes
    # The recurrence multiplies by the state three times a token, and its backward pass twice as often.
    least_flops = 3 * 3 * 2 * peers.HEAD_DIM * grad.numel()
    return ours_ms, peer_ms, 1e3 * max(least_bytes / bytes_per_s, least_flops / flops_per_s)


def main() -> None:
    print("Error against float64, ours / the peer's")
    for case, row in errors().items():
        print(f"  {case}:", ", ".join(f"{name} {a:.1e} / {b:.1e}" for name, (a, b) in row.items()))
    for batch, length, heads in SHAPES:
        ours_ms, peer_ms, floor_ms = compare(batch, length, heads)
        print(f"{batch} x {length} x {heads} heads: {ours_ms:.2f} ms, peer {peer_ms:.2f} ms, floor {floor_ms:.2f} ms")


if __name__ == "__main__":
    main()
