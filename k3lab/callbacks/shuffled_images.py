"""Does the model look at the picture? Caption loss with the right one, and with another's."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from k3lab.callbacks.common import k3_module
from k3lab.datamodules import Batch
from k3lab.modules.objective import losses_by_token
from k3lab.modules.validation import Sums


class ShuffledImages(Callback):
    """Logs `val/caption_loss` and `val/caption_loss_shuffled`, over the same targets.

    Each picture trades places with a different one of the same grid in its batch, so nothing changes but the pixels.
    Pictures with no such partner are left out of both figures; `val/captions_compared` counts the rest.
    """

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sums = Sums(trainer.world_size)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        model = k3_module(pl_module).model
        if batch.pixel_values is None or batch.grid_thws is None or model.vision is None:
            return
        patch_counts = batch.grid_thws.prod(-1).tolist()
        pictures = batch.pixel_values.split(patch_counts)
        partners = _partners(pictures, batch.grid_thws)
        shuffled = replace(batch, pixel_values=torch.cat([pictures[partner] for partner in partners]))
        with trainer.precision_plugin.forward_context():
            shuffled_losses = losses_by_token(model, shuffled)

        # Each picture is one unbroken run of placeholders, which tells its document.
        is_image = batch.input_ids.flatten().cpu() == model.config.media_placeholder_token_id
        starts = (is_image & ~F.pad(is_image[:-1], (1, 0))).nonzero()[:, 0]
        documents = torch.bucketize(starts, batch.document_offsets, right=True) - 1
        traded = torch.tensor([partner != index for index, partner in enumerate(partners)])
        compared = torch.zeros(len(batch.document_offsets) - 1, dtype=torch.bool).index_fill(0, documents[traded], True)
        targets = compared.repeat_interleave(batch.document_offsets.diff()).to(batch.loss_mask.device)
        targets = targets.view_as(batch.loss_mask) & batch.loss_mask

        self._sums.add("right", (outputs * targets).sum())
        self._sums.add("shuffled", (shuffled_losses * targets).sum())
        self._sums.add("targets", targets.sum())
        self._sums.add("documents", compared.sum())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums = self._sums.across_ranks()
        if sums.get("targets"):
            k3_module(pl_module).log_reduced(
                {
                    "val/caption_loss": sums["right"] / sums["targets"],
                    "val/caption_loss_shuffled": sums["shuffled"] / sums["targets"],
                    "val/captions_compared": sums["documents"],
                }
            )


def _partners(pictures: tuple[Tensor, ...], grids: Tensor) -> list[int]:
    """For each picture, the next different one of its grid, or itself. Several captions can share one picture."""
    alike = defaultdict(list)
    for index, grid in enumerate(grids.tolist()):
        alike[tuple(grid)].append(index)
    partners = list(range(len(pictures)))
    for group in alike.values():
        for place, index in enumerate(group):
            others = group[place + 1 :] + group[:place]
            partners[index] = next((o for o in others if not torch.equal(pictures[o], pictures[index])), index)
    return partners
