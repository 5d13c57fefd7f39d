"""Next-token prediction on a packed batch. Losses are sums: only a whole step knows what to divide by."""

from typing import NamedTuple

import torch
from torch import Tensor

from k3lab.datamodules import Batch
from k3lab.model import K3, Context, Trace
from k3lab.ops.cross_entropy import IGNORE_INDEX, linear_cross_entropy, token_losses
from k3lab.ops.documents import Documents


class Losses(NamedTuple):
    objective: Tensor  # What to backpropagate: the weighted total of `sums`.
    sums: Tensor  # [heads]: the next token's, then the MTP layer's if there is one.
    counts: Tensor  # [heads]: targets in each sum.


def summed_losses(model: K3, batch: Batch, trace: Trace | None = None) -> Losses:
    return losses_from_embedding(model, embed(model, batch), batch, _context(batch, trace))


def embed(model: K3, batch: Batch) -> Tensor:
    return model.embed(batch.input_ids.flatten(), model.encode_images(batch.pixel_values, batch.grid_thws))


def losses_from_embedding(model: K3, embedding: Tensor, batch: Batch, context: Context) -> Losses:
    hidden, mixture = model.backbone(embedding, context, keep_mixture=model.mtp is not None)
    hiddens = [hidden] if model.mtp is None else [hidden, model.mtp(mixture, embedding, context)]
    sums, counts = [], []
    for ahead, states in enumerate(hiddens, start=1):
        targets = _targets(batch, context.documents, ahead)
        sums.append(linear_cross_entropy(states, model.lm_head.weight, targets))
        counts.append((targets != IGNORE_INDEX).sum())
    objective = sums[0] if model.mtp is None else sums[0] + model.config.mtp_loss_weight * sums[1]
    return Losses(objective, torch.stack(sums).detach(), torch.stack(counts))


@torch.no_grad()
def losses_by_token(model: K3, batch: Batch, trace: Trace | None = None) -> Tensor:
    """[rows, length]: the loss of predicting each target, at the target's own place; 0 elsewhere."""
    context = _context(batch, trace)
    hidden, _ = model.backbone(embed(model, batch), context)
    losses = token_losses(hidden, model.lm_head.weight, _targets(batch, context.documents, ahead=1))
    return losses.roll(1).view_as(batch.input_ids)


def _context(batch: Batch, trace: Trace | None) -> Context:
    documents = Documents(batch.document_offsets, batch.input_ids.device)
    return Context(documents, batch.token_mask.flatten(), trace or Trace())


def _targets(batch: Batch, documents: Documents, ahead: int) -> Tensor:
    """For each token, the id `ahead` places on, if that is a target in the same document."""
    reachable = batch.loss_mask.flatten() & (documents.positions >= ahead)
    return batch.input_ids.flatten().where(reachable, IGNORE_INDEX).roll(-ahead)
