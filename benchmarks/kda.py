"""KDA against the peer's: kernel time, and errors against float64 on the same inputs.

Usage: python -m benchmarks.kda
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from fla.ops.kda import chunk_kda
from torch import Tensor

from benchmarks import peers
from k3lab.ops.documents import Documents
from k3lab.ops.kda import kda

SHAPES = [(8, 4096, 8), (1, 65536, 8), (1, 8192, 96), (1024, 30, 8)]  # Documents, their length, heads.
CHECKED_SHAPE = (2, 2048, 8)
RESULTS = ["output", "dq", "dk", "dv", "ddecay", "dbeta", "dA_log", "ddt_bias"]


def make_inputs(batch: int, length: int, heads: int) -> list[Tensor]:
    per_channel = [peers.leaf(batch * length, heads, peers.HEAD_DIM) for _ in range(4)]
    parameters = [peers.leaf(size, dtype=torch.float32) for size in (heads, heads * peers.HEAD_DIM)]
    return [*per_channel, peers.leaf(batch * length, heads), *parameters]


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


def both_ways(mix: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    out = mix(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def errors(side: Callable[..., Tensor]) -> dict[str, float]:
    torch.manual_seed(0)
    batch, length, _ = CHECKED_SHAPE
    inputs, documents = make_inputs(*CHECKED_SHAPE), Documents.from_lengths([length] * batch, "cuda")
    grad = torch.randn_like(inputs[0])
    actual = both_ways(partial(side, documents), inputs, grad)
    expected = both_ways(partial(ours, documents), [x.double() for x in inputs], grad.double())
    return {name: ((a - b).norm() / b.norm()).item() for name, a, b in zip(RESULTS, actual, expected, strict=True)}


def milliseconds(side: Callable[..., Tensor], batch: int, length: int, heads: int) -> tuple[float, float]:
    """Forward, and forward plus backward."""
    inputs = make_inputs(batch, length, heads)
    mix = partial(side, Documents.from_lengths([length] * batch, "cuda"))
    with torch.no_grad():
        forward = peers.kernel_ms(partial(mix, *inputs))
    return forward, peers.kernel_ms(partial(both_ways, mix, inputs, torch.randn_like(inputs[0])))


def main() -> None:
    for name, side in [("k3lab", ours), ("peer", peer)]:
        print(f"{name}: error against float64:", ", ".join(f"{of} {error:.1e}" for of, error in errors(side).items()))
        for batch, length, heads in SHAPES:
            forward, both = milliseconds(side, batch, length, heads)
            print(
                f"  {batch} x {length} tokens, {heads} heads: forward {forward:.2f} ms, forward+backward {both:.2f} ms"
            )


if __name__ == "__main__":
    main()
