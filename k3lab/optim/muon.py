"""Muon for matrices and AdamW for the rest, as one optimizer, so that a step is a step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from k3lab.errors import UserError
from k3lab.optim.newton_schulz import orthogonalize

MAX_BATCH_ELEMENTS = 2**27  # Bounds the memory of one Newton-Schulz batch.


class Block(NamedTuple):
    """Views [matrices, rows, columns] of one part of a parameter."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class Muon(torch.optim.Optimizer):
    """M ← μM + ∇, then W ← W − η (0.2 √max(n, m) · NS(∇ + μM) + λW).

    Keys of a parameter group, beside the arguments:
        algorithm: "muon" or "adamw".
        row_blocks: heights of the blocks that are orthogonalised separately, repeating down the rows. `(128,)` is one
            block per head, `(128, 64)` two. Without it, a parameter is one matrix, a 3-D parameter a stack of them,
            and a 4-D convolution one matrix of flattened filters.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"algorithm": "muon", "row_blocks": None})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if param_group["algorithm"] not in ("muon", "adamw"):
            raise UserError(f"a group's algorithm is muon or adamw, got {param_group['algorithm']!r}")
        if param_group["algorithm"] == "muon" and any(param.ndim < 2 for param in param_group["params"]):
            raise UserError('Muon orthogonalises matrices; put gains and biases in a group with algorithm="adamw"')

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None

        # Blocks of one shape share their Newton-Schulz iterations, whichever parameters they come from.
        alike: dict[tuple[Any, ...], list[Block]] = defaultdict(list)
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if group["algorithm"] == "adamw":
                self._adamw_step(params, group)
                continue
            for block in (block for param in params for block in self._blocks(param, group["row_blocks"])):
                kind = (block.weight.shape[1:], block.weight.device, block.weight.dtype)
                alike[group["lr"], group["weight_decay"], group["momentum"], kind].append(block)
        # The largest go first, and keep a GPU busy while the host launches the many small ones.
        for (lr, weight_decay, momentum, _), blocks in sorted(alike.items(), key=lambda item: -_size(item[1])):
            for batch in _batches(blocks):
                _muon_step(batch, lr, weight_decay, momentum)
        return loss

    def _blocks(self, param: Tensor, row_blocks: tuple[int, ...] | None) -> Iterator[Block]:
        state = self.state[param]
        if not state:
            state["momentum"] = torch.zeros_like(param)
        assert param.grad is not None
        parts = (_as_matrices(tensor, row_blocks) for tensor in (param, param.grad, state["momentum"]))
        return map(Block, *parts)

    def _adamw_step(self, params: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if not state:
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        adamw(
            params,
            grads=[param.grad for param in params if param.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            foreach=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _muon_step(blocks: list[Block], lr: float, weight_decay: float, momentum: float) -> None:
    like = blocks[0].weight
    counts = [len(block.weight) for block in blocks]
    dtype = torch.bfloat16 if like.is_cuda else torch.promote_types(like.dtype, torch.float32)
    lookahead = like.new_empty(sum(counts), *like.shape[1:], dtype=dtype)
    for block, out in zip(blocks, lookahead.split(counts), strict=True):
        torch.add(block.gradient, block.momentum, alpha=momentum, out=block.momentum)
        torch.add(block.gradient, block.momentum, alpha=momentum, out=out)

    # This scale gives the update AdamW's typical size, so that both share one learning rate.
    scale = 0.2 * math.sqrt(max(like.shape[1:]))
    for block, update in zip(blocks, orthogonalize(lookahead, -lr * scale).split(counts), strict=True):
        torch.add(update, block.weight, alpha=1 - lr * weight_decay, out=block.weight)


def _as_matrices(tensor: Tensor, row_blocks: tuple[int, ...] | None) -> tuple[Tensor, ...]:
    if row_blocks:
        return tensor.unflatten(0, (-1, sum(row_blocks))).split(list(row_blocks), dim=1)
    return (tensor if tensor.ndim == 3 else tensor.view(1, len(tensor), -1),)


def _batches(blocks: list[Block]) -> Iterator[list[Block]]:
    batch: list[Block] = []
    for block in blocks:
        if batch and _size([*batch, block]) > MAX_BATCH_ELEMENTS:
            yield batch
            batch = []
        batch.append(block)
    yield batch


def _size(blocks: list[Block]) -> int:
    return sum(block.weight.numel() for block in blocks)
