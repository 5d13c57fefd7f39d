"""One decoding step: a token in and a token out for each running sequence, with no Python for any single one."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor, nn

from k3lab.inference import sampling
from k3lab.inference.graphs import Bucket, Drawn, Graph, Recorder, can_capture
from k3lab.inference.modes import evaluating
from k3lab.inference.sublayers import DepthStep, Rows, Step, overwrite, rearranged
from k3lab.model import K3, Cache, Context
from k3lab.model.cache import pages_for
from k3lab.model.continuation import Continuation
from k3lab.ops.dispatch import requested_kernels
from k3lab.ops.documents import Documents

_warn_once = functools.cache(logging.getLogger(__name__).warning)


class Decoder:
    """Replays CUDA graphs where it can: on a GPU, with kernels allowed, and no module that must be called as it is."""

    tokens_fed = draws = 1  # For each sequence in a step.

    def __init__(self, model: K3, cache: Cache, banned: Tensor, dtype: torch.dtype, cuda_graphs: bool) -> None:
        self.model, self.cache, self.banned, self.dtype, self.device = model, cache, banned, dtype, banned.device
        self._may_capture = cuda_graphs and can_capture(self.device)
        self._graphs: dict[Bucket, Graph] = {}
        self._moves = cache.moves
        self._steps: list[Step | None] = []
        self._depth: DepthStep
        self._addresses: list[int] = []
        self.refresh()

    def refresh(self) -> None:
        """Derive the steps' tensors again. They are overwritten where they lie, if that keeps the graphs valid."""
        model = self.model
        self._modules = [*model.backbone.sublayers, model.lm_head]
        weights = [*model.parameters(), *model.buffers()]
        if (addresses := [weight.data_ptr() for weight in weights]) != self._addresses:
            self._addresses, self._steps = addresses, [None] * len(self._modules)
            self._graphs.clear()
        borrowed = {weight.untyped_storage().data_ptr() for weight in weights}
        depth = DepthStep(model.backbone)
        if not (self._graphs and overwrite(self._depth, depth, borrowed)):
            self._depth = depth
            self._graphs.clear()
        for index, module in enumerate(self._modules):
            step = rearranged(module, self.dtype)
            if not (self._graphs and overwrite(self._steps[index], step, borrowed)):
                self._steps[index] = step
                self._graphs.clear()
        if self._may_capture and None in self._steps:
            _warn_once("Decoding without CUDA graphs: the model has hooks, or layers of your own")

    def __call__(self, tokens: list[int], slots: np.ndarray, settings: np.ndarray) -> Drawn:
        """Feed each sequence its token, and draw the next. Returns the tokens and their log-probabilities."""
        drawn, _ = self._step(tokens, slots, settings)
        return drawn

    def _step(self, tokens: list[int], slots: np.ndarray, settings: np.ndarray) -> tuple[Drawn, Graph | None]:
        """With the graph that gave the results, if one did."""
        positions, truncate = self.cache.advance(slots, self.tokens_fed), sampling.truncates(settings)
        columns = np.array([tokens, slots, positions, self.cache.places(slots, positions)])
        table = self.cache.table[slots, : pages_for(positions.max() + self.tokens_fed)]
        context = None
        if None in self._steps:
            documents = Documents(torch.arange(len(slots) + 1), self.device)
            context = Context(documents, cache=Continuation(self.cache, slots, positions, documents))
        elif self._may_capture and requested_kernels() != "torch":
            graph = self._graph(Bucket.holding(len(slots), table.shape[1], truncate))
            return graph(columns, table, settings), graph
        arrays = columns, np.ascontiguousarray(table), settings
        on_device = [torch.from_numpy(array).to(self.device) for array in arrays]
        return self._forward(on_device[0], on_device[1], on_device[2], truncate, context), None

    def _graph(self, bucket: Bucket) -> Graph:
        if self.cache.moves != self._moves:
            self._moves = self.cache.moves
            self._graphs.clear()
        if not self._graphs:
            self._recorder = Recorder(self.device)  # The last one's memory went with its graphs.
        if bucket not in self._graphs:
            self._graphs[bucket] = Graph(bucket, self._forward, self._recorder, self.device, self.draws)
        return self._graphs[bucket]

    def _forward(
        self, columns: Tensor, table: Tensor, settings: Tensor, truncate: bool, context: Context | None = None
    ) -> Drawn:
        tokens, slots, positions, places = columns
        rows = Rows(self.cache, slots, positions, places, table)
        output = self.model.embed_tokens(tokens).to(self.dtype)
        sources = self._depth.open(output)
        for site, (module, step) in enumerate(zip(self._modules, self._steps, strict=True)):
            x = self._depth(sources, site, output)
            output = step(x, rows) if step else self._as_it_is(module, x, context)
        return sampling.draw(output, self.banned, settings, truncate)

    def _as_it_is(self, module: nn.Module, x: Tensor, context: Context | None) -> Tensor:
        with evaluating(module, self.dtype, self.device):
            return module(x) if module is self.model.lm_head else module(x, context).to(self.dtype)
