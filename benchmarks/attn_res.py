"""All of `small`'s depth reads and their gradient sums, with sublayers that do nothing, against the peer's.

Usage: python -m benchmarks.attn_res
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import peers
from k3lab.ops.attn_res import depth_stream
from k3lab.ops.rms_norm.reference import widened

Hidden = Callable[[peers.Model, Tensor], Tensor]

BLOCK_SIZES = [2 * peers.LAYERS_PER_BLOCK] * (peers.LAYERS // peers.LAYERS_PER_BLOCK)
EPS = 1e-6  # The peer's.


class Shuffle(nn.Module):
    """A sublayer without weights whose output points away from its input, as a trained one's does."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("order", torch.randperm(peers.WIDTH, device="cuda"))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.order]


def peer_stack(sublayer: Callable[[], nn.Module]) -> peers.Model:
    with torch.device("meta"):
        model = peers.Model()
    model.embed = model.head = model.sublayers = None
    model.to_empty(device="cuda").bfloat16()
    model.sublayers = nn.ModuleList(sublayer() for _ in range(sum(BLOCK_SIZES)))
    for weight in model.parameters():
        nn.init.ones_(weight)
    for query in model.queries:
        nn.init.normal_(query, std=peers.WIDTH**-0.5)
    return model


def our_hidden(model: peers.Model, embedding: Tensor) -> Tensor:
    queries = widened(torch.stack(list(model.queries))) * torch.stack(list(model.key_gains))
    stream = depth_stream(embedding.flatten(0, 1), queries, [norm.weight for norm in model.norms], BLOCK_SIZES, EPS)
    for sublayer in model.sublayers:
        stream.write(sublayer(stream.read()))
    return stream.read().view_as(embedding)


def both_ways(hidden: Hidden, model: peers.Model, embedding: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    out = hidden(model, embedding)
    return out, *torch.autograd.grad(
        out, [embedding, *model.queries, *model.key_gains, *model.norms.parameters()], grad
    )


def least_bytes() -> int:
    """Each way, a site moves its sublayer's input and output and the partial sum. A block reads earlier ones once."""
    blocks, sites = len(BLOCK_SIZES), sum(BLOCK_SIZES) + 1
    tensors = 2 * sites + 2 * (sites - blocks - 1) + blocks * (blocks + 1) // 2
    return 2 * tensors * peers.BATCH * peers.LENGTH * peers.WIDTH * torch.bfloat16.itemsize


def compare(bytes_per_s: float = 3.0e12, flops_per_s: float = 798e12) -> tuple[float, float, float]:
    """Our time, the peer's and the floor for forward + backward, in ms."""
    model, embedding = peer_stack(nn.Identity), peers.leaf(peers.BATCH, peers.LENGTH, peers.WIDTH)
    grad = torch.randn_like(embedding)
    ours, peer = (peers.kernel_ms(partial(both_ways, hidden, model, embedding, grad), 5) for hidden in SIDES)
    # A score and a weighted sum for each source of each site, and twice that in backward.
    sources = sum((index + 2) * size for index, size in enumerate(BLOCK_SIZES)) + 1
    return ours, peer, 1e3 * max(least_bytes() / bytes_per_s, 12 * sources * embedding.numel() / flops_per_s)


def errors(sublayer: Callable[[], nn.Module] = Shuffle) -> dict[str, tuple[float, ...]]:
    """Our relative error against float64, and the peer's."""
    model, embedding = peer_stack(sublayer), peers.leaf(1, 1024, peers.WIDTH)
    grad, sites = torch.randn_like(embedding), len(model.queries)

    def results(hidden: Hidden, dtype: torch.dtype) -> list[Tensor]:
        out, embedding_grad, *rows = both_ways(hidden, deepcopy(model).to(dtype), embedding.to(dtype), grad.to(dtype))
        return [out, embedding_grad, *torch.stack(rows).split(sites)]

    names = ["output", "embedding's gradient", "queries' gradient", "key gains' gradient", "gains' gradient"]
    columns = results(our_hidden, torch.float64), *(results(hidden, torch.bfloat16) for hidden in SIDES)
    return {
        name: tuple(((actual - exact).norm() / exact.norm()).item() for actual in sides)
        for name, exact, *sides in zip(names, *columns, strict=True)
    }


SIDES = our_hidden, peers.Model.hidden

if __name__ == "__main__":
    print("forward + backward: ours {:.2f} ms, peer {:.2f} ms, floor {:.2f} ms".format(*compare()), flush=True)
    for name, (ours, peer) in errors().items():
        print(f"error of the {name}: ours {ours:.1e}, peer {peer:.1e}")
