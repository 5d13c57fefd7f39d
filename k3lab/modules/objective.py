"""Next-token prediction on a packed batch. Losses are sums: only a whole step knows what to divide by."""

from typing import NamedTuple

import torch
from torch import Tensor

from k3lab.datamodules import Batch
from k3lab.model import K3, Context, Trace
from k3lab.ops.cross_entropy import IGNORE_INDEX, linear_cross_entropy, token_losses
from k3lab.ops.documents import Documents


class Losses(NamedTuple):
    sums: Tensor  # [heads]: the next token's, then the MTP layer's if there is one.
    counts: Tensor  # [heads]: targets in each sum.


def summed_losses(model: K3, batch: Batch, trace: Trace | None = None) -> Losses:
    embedding, context = _prepare(model, batch, trace)
    hidden, mixture = model.backbone(embedding, context, keep_mixture=model.mtp is not None)
    hiddens = [hidden] if model.mtp is None else [hidden, model.mtp(mixture, embedding, context)]
    sums, counts = [], []
    for ahead, states in enumerate(hiddens, start=1):
        targets = _targets(batch, context.documents, ahead)
        sums.append(linear_cross_entropy(states, model.lm_head.weight, targets))
        counts.append((targets != IGNORE_INDEX).sum())
    return Losses(torch.stack(sums), torch.stack(counts))


@torch.no_grad()
def losses_by_token(model: K3, batch: Batch, trace: Trace | None = None) -> Tensor:
    """[rows, length]: the loss of predicting each target, at the target's own place; 0 elsewhere."""
    embedding, context = _prepare(model, batch, trace)
    hidden, _ = model.backbone(embedding, context)
    losses = token_losses(hidden, model.lm_head.weight, _targets(batch, context.documents, ahead=1))
    return losses.roll(1).view_as(batch.input_ids)


def _prepare(model: K3, batch: Batch, trace: Trace | None) -> tuple[Tensor, Context]:
    documents = Documents(batch.document_offsets, batch.input_ids.device)
    embedding = model.embed(batch.input_ids.flatten(), model.encode_images(batch.pixel_values, batch.grid_thws))
    return embedding, Context(documents, batch.token_mask.flatten(), trace or Trace())


def _targets(batch: Batch, documents: Documents, ahead: int) -> Tensor:
    """For each token, the id `ahead` places on, if that is a target in the same document."""
    reachable = batch.loss_mask.flatten() & (documents.positions >= ahead)
    return batch.input_ids.flatten().where(reachable, IGNORE_INDEX).roll(-ahead)
