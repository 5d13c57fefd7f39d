"""From a plan's rows to a Batch: decodes the pictures and lays out the tensors."""

from collections.abc import Sequence

import numpy as np
import torch

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.encoding import Encoder
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.packing import Row
from k3lab.vision import ImageError


def collate(
    rows: Sequence[Row], encoder: Encoder, batch_size: int, seq_len: int
) -> tuple[Batch, list[tuple[str, str]]]:
    """Also returns the source and report of each document that would not decode. Its room becomes padding."""
    table = np.zeros((3, batch_size * seq_len), np.int64)
    table[0] = encoder.tokenizer.pad_id
    token_mask = np.zeros(batch_size * seq_len, bool)
    offsets, patches, grids, failures = [0], [], [], []
    for index in range(batch_size):
        for document in rows[index] if index < len(rows) else ():
            try:
                patches += encoder.patchify(document.items)
            except (ImageError, DataError) as error:
                failures.append((document.source, f"{document.name}: {error}"))
                continue
            grids += [item.grid for item in document.items]
            offsets.append(offsets[-1] + len(document))
            table[:, offsets[-2] : offsets[-1]] = document.table
        token_mask[index * seq_len : offsets[-1]] = True
        if offsets[-1] < (index + 1) * seq_len:
            offsets.append((index + 1) * seq_len)
    table[1:, offsets[:-1]] = 0  # nothing predicts a document's first token

    batch = Batch(
        input_ids=torch.from_numpy(table[0].reshape(batch_size, seq_len).copy()),
        loss_mask=torch.from_numpy(table[1].reshape(batch_size, seq_len).astype(bool)),
        token_mask=torch.from_numpy(token_mask.reshape(batch_size, seq_len)),
        document_offsets=torch.tensor(offsets),
        pixel_values=torch.cat(patches) if patches else None,
        grid_thws=torch.tensor(grids) if grids else None,
        target_bytes=int(table[2].sum()),
        normalize=encoder.processor.normalize if encoder.processor else None,
    )
    return batch, failures
