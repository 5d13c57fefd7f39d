"""All of `small`'s depth reads and their gradient sums, with sublayers that do nothing, against the peer's.

Usage: python -m benchmarks.attn_res
"""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from benchmarks import peers
from k3lab.ops.attn_res import depth_stream

BLOCK_SIZES = [2 * peers.LAYERS_PER_BLOCK] * (peers.LAYERS // peers.LAYERS_PER_BLOCK)
EPS = 1e-6  # The peer's.


def peer_stack() -> peers.Model:
    with torch.device("meta"):
        model = peers.Model()
    model.embed = model.head = None
    model.sublayers = nn.ModuleList(nn.Identity() for _ in model.sublayers)
    model.to_empty(device="cuda").bfloat16()
    for weight in model.parameters():
        nn.init.ones_(weight)
    for query in model.queries:
        nn.init.normal_(query, std=peers.WIDTH**-0.5)
    return model


def our_hidden(model: peers.Model, embedding: Tensor) -> Tensor:
    queries = torch.stack(list(model.queries)).to(torch.promote_types(embedding.dtype, torch.float32))
    queries = queries * torch.stack(list(model.key_gains))
    stream = depth_stream(embedding, queries, [norm.weight for norm in model.norms], BLOCK_SIZES, EPS)
    for _ in model.sublayers:
        stream.write(stream.read())
    return stream.read()


def both_ways(hidden: Callable[..., Tensor], model: peers.Model, embedding: Tensor, grad: Tensor) -> list[Tensor]:
    out = hidden(model, embedding)
    return [out, *torch.autograd.grad(out, [embedding, *model.parameters()], grad)]


def main() -> None:
    model, embedding = peer_stack(), peers.leaf(peers.BATCH * peers.LENGTH, peers.WIDTH)
    grad = torch.randn_like(embedding)
    few = embedding[:1024].detach().double().requires_grad_()
    expected = both_ways(our_hidden, deepcopy(model).double(), few, grad[:1024].double())

    for name, hidden in [("k3lab", our_hidden), ("peer", peers.Model.hidden)]:
        actual = both_ways(hidden, model, few.bfloat16(), grad[:1024])
        errors = [(a - b).norm() / b.norm() for a, b in zip(actual[:2], expected, strict=False)]
        with torch.no_grad():
            forward_ms = peers.kernel_ms(lambda hidden=hidden: hidden(model, embedding), 5)
        both_ms = peers.kernel_ms(lambda hidden=hidden: both_ways(hidden, model, embedding, grad), 5)
        print(
            f"{name}: forward {forward_ms:.2f} ms, forward+backward {both_ms:.2f} ms; "
            f"error against float64: output {errors[0]:.1e}, embedding's gradient {errors[1]:.1e}"
        )


if __name__ == "__main__":
    main()
