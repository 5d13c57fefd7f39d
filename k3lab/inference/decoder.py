"""One decoding step: a token in and a token out for each running sequence, with no Python for any single one."""

import numpy as np
import torch
from torch import Tensor, nn

from k3lab.inference import sampling
from k3lab.inference.modes import evaluating
from k3lab.inference.sublayers import Rows, Step, rearranged
from k3lab.model import K3, Cache, Context
from k3lab.model.cache import PAGE, Continuation
from k3lab.model.residuals import open_stream
from k3lab.ops.documents import Documents


class Decoder:
    def __init__(self, model: K3, cache: Cache, banned: Tensor, dtype: torch.dtype, cuda_graphs: bool) -> None:
        self.model, self.cache, self.banned, self.dtype = model, cache, banned, dtype
        self.device = banned.device
        self._modules: list[nn.Module] = [*model.backbone.sublayers, model.lm_head]
        self._sites = model.backbone.sites
        self.refresh()

    def refresh(self) -> None:
        self._steps: list[Step | None] = [
            rearranged(module, self.dtype, module is self.model.lm_head) for module in self._modules
        ]

    def __call__(self, tokens: list[int], slots: np.ndarray, settings: np.ndarray) -> tuple[Tensor, Tensor]:
        """Feed each sequence its token, and draw the next. Returns the tokens and their log-probabilities."""
        positions = self.cache.advance(slots, 1)
        columns = np.stack([tokens, slots, positions, self.cache.places(slots, positions)])
        table = self.cache.table[slots, : positions.max() // PAGE + 1]
        context = None
        if None in self._steps:
            documents = Documents(torch.arange(len(slots) + 1), self.device)
            context = Context(documents, cache=Continuation(self.cache, slots, positions, documents))
        inputs = (torch.from_numpy(x).to(self.device) for x in (columns, table, settings))
        return self._forward(*inputs, sampling.truncates(settings), context)

    def _forward(
        self, columns: Tensor, table: Tensor, settings: Tensor, truncate: bool, context: Context | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens, slots, positions, places = columns
        rows = Rows(self.cache, slots, positions, places, table)
        embedding = self.model.embed_tokens(tokens).to(self.dtype)
        stream = open_stream(embedding, self._sites, self.model.backbone.sublayers_per_block)
        *sublayers, (head, head_step) = zip(self._modules, self._steps, strict=True)
        for module, step in sublayers:
            stream.write(step(stream.read(), rows) if step else self._as_it_is(module, stream.read(), context))
        logits = head_step(stream.read(), rows) if head_step else self._as_it_is(head, stream.read())
        return sampling.draw(logits, self.banned, settings, truncate)

    def _as_it_is(self, module: nn.Module, *inputs: object) -> Tensor:
        with evaluating(module, self.dtype, self.device):
            return module(*inputs)
