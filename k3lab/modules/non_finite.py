"""Find where a NaN or an infinity began."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from k3lab.model import K3
from k3lab.optim.shards import local


class NonFiniteLossError(FloatingPointError):
    """Raised on every rank before the update, so the weights are still those of the step before."""

    def __init__(self, step: int, quantity: str, place: str) -> None:
        super().__init__(f"the {quantity} is not finite at step {step}; first affected: {place}")
        self.step, self.place = step, place


def first_affected(model: K3, forward: Callable[[], object], ranks: int) -> str | None:
    """Every rank calls this, and gets the same answer from all their tokens and all their parts of the weights.

    A layer's output if one is broken; else a weight; else the deepest gradient, which the backward pass reaches first.
    """
    output, named = _first_broken_output(model, forward), list(model.named_parameters())
    suspects = [*named, *((f"the gradient of {name}", param.grad) for name, param in reversed(named))]
    broken = (index for index, (_, t) in enumerate(suspects) if t is not None and not local(t).isfinite().all())
    findings = [(output, next(broken, None))] * ranks
    if ranks > 1:
        dist.all_gather_object(findings, findings[0])
    indices = sorted(index for _, index in findings if index is not None)
    return next(iter([*(name for name, _ in findings if name), *(suspects[index][0] for index in indices)]), None)


def _first_broken_output(model: K3, forward: Callable[[], object]) -> str | None:
    """Run `forward` again and name the first layer that returns a non-finite value."""
    affected: list[str] = []

    def check(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not affected and isinstance(output, Tensor) and not output.isfinite().all():
            arrived_broken = isinstance(inputs[0], Tensor) and not inputs[0].isfinite().all()
            affected.append(f"the input of {name}" if arrived_broken else name)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in _layers(model):
            hooks.enter_context(module.register_forward_hook(partial(check, name)))
        forward()
    return affected[0] if affected else None


def _layers(model: K3) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        parent, _, last = name.rpartition(".")
        if last in ("embed_tokens", "mixer", "ffn", "patch_embed", "vision_tower", "mm_projector") or parent.endswith(
            "encoder.blocks"
        ):
            yield name, module
