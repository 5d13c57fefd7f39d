"""What training needs to know of where a model's weights are. Here every rank has them all; `sharding.py` divides."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from k3lab.checkpoints import Rows
from k3lab.model import K3, ModelConfig
from k3lab.parallel.layout import Layout

T = TypeVar("T")


class Placement:
    """One device, or DDP. Under any other layout, every rank must call `run`, `gradients` and `norms` alike."""

    def __init__(self, model: K3, layout: Layout, rank: int = 0) -> None:
        self.model, self.layout, self.rank = model, layout, rank

    @property
    def architecture(self) -> K3 | ModelConfig:
        """What to count the whole model's parameters and operations from."""
        return self.model.config if self.layout.splits_the_model else self.model

    @property
    def speaks_for_its_batch(self) -> bool:
        """True on one of the ranks that hold the same batch, so that a sum over ranks counts it once."""
        return self.rank % self.layout.context == 0

    def own_tokens(self, by_token: Tensor) -> Tensor:
        """Of a value for each of the batch's tokens, those of the tokens that pass through this rank's layers."""
        return by_token.flatten().chunk(self.layout.context)[self.rank % self.layout.context]

    def run(self, forward: Callable[[], T]) -> T:
        """A forward pass, which may use any part of the model."""
        return forward()

    def gradients(self, params: Iterable[nn.Parameter]) -> list[Tensor]:
        """This rank's parts of the gradients, averaged over the ranks. Call it once, after a step's backward passes."""
        return [param.grad for param in params if param.grad is not None]

    def norms(self, groups: Sequence[Sequence[nn.Parameter]]) -> Tensor:
        """The norm of each group's whole gradient."""
        gradients = [[param.grad for param in group if param.grad is not None] for group in groups]
        return torch.stack([torch.nn.utils.get_total_norm(group) for group in gradients])

    def rows(self, tensor: Tensor, like: Tensor | None = None) -> Rows:
        """This rank's part of one of the model's tensors, or of one that is divided `like` a parameter."""
        return Rows(tensor.detach(), 0, tensor.shape)

    def state(self) -> dict[str, Rows]:
        """The model's state dict, as far as this rank holds it."""
        return {name: self.rows(tensor) for name, tensor in self.model.state_dict(keep_vars=True).items()}
