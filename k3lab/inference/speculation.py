"""Speculative decoding: the draft proposes some tokens, and one pass of the model judges them all.

That pass leaves KDA's states as they were, and hands back each layer's projected inputs. Those of the tokens that are
kept are then replayed, so a rejected token never touches a state. MLA's rows past the kept ones are written over later.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k3lab.inference import sampling
from k3lab.inference.decoder import Decoder
from k3lab.inference.draft import DraftStep, check_speculation
from k3lab.inference.generation import Generation
from k3lab.inference.graphs import Drawn
from k3lab.inference.sublayers import KDAStep, Rows
from k3lab.model import K3, Cache, Context
from k3lab.model.cache import PAGE


class Speculator(Decoder):
    """A round has fixed shapes and never waits for the device, so it is one CUDA graph as a plain step is.

    The host then decides how many tokens are kept, since a stop may come early, and a second graph keeps them.
    """

    def __init__(
        self, model: K3, cache: Cache, banned: Tensor, dtype: torch.dtype, cuda_graphs: bool, draft_tokens: int
    ) -> None:
        self.draft_tokens, self.tokens_fed = draft_tokens, 1 + draft_tokens
        self.draws = 1 + 2 * draft_tokens  # The round's last token, each proposal, and each verdict.
        super().__init__(model, cache, banned, dtype, cuda_graphs)

    def refresh(self) -> None:
        check_speculation(self.model, self.draft_tokens)
        self._graphs.clear()
        super().refresh()
        self.draft = DraftStep(self.model, self.dtype)

    def extend(self, running: Sequence[Generation], slots: np.ndarray, settings: np.ndarray) -> None:
        """One round: each generation gains from 1 to `tokens_fed` tokens."""
        drawn, graph = self._step([generation.tokens[-1] for generation in running], slots, settings)
        counts = np.array(list(map(self._append, running, *(part.tolist() for part in drawn[:3]))))
        self.cache.lengths[slots] -= self.tokens_fed - counts
        if graph:
            graph.then(self._keep, slots, counts)
        else:
            self._keep(drawn, *torch.from_numpy(np.stack([slots, counts])).to(self.device))

    def _keep(self, drawn: Drawn, slots: Tensor, counts: Tensor) -> None:
        features, *projected = drawn[3:]
        for step, inputs in zip((step for step in self._steps if isinstance(step, KDAStep)), projected, strict=True):
            step.replay(inputs, self.cache, slots, counts)
        last = features.take_along_dim(counts[:, None, None] - 1, 1)[:, 0]
        self.draft.last_features(self.cache).index_copy_(0, slots, last)

    def _append(self, generation: Generation, tokens: list[int], log_probs: list[float], accepted: int) -> int:
        """How many it took. A stop may come before the last."""
        count = 0
        while count <= accepted and not generation.finish_reason:
            generation._append(tokens[count], log_probs[count])
            count += 1
        generation.drafted += self.draft_tokens
        generation.accepted += min(count, accepted)
        return count

    def _forward(
        self, columns: Tensor, table: Tensor, settings: Tensor, truncate: bool, context: Context | None = None
    ) -> Drawn:
        (tokens, slots, first, _), fed = columns, self.tokens_fed
        positions = first[:, None] + torch.arange(fed, device=first.device)
        places = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
        settings = settings.unflatten(1, (self.draws, -1))
        rows = Rows(self.cache, slots, positions, places, table)

        drafts, draft_logits = self._propose(tokens, rows, settings[:, 1:fed], truncate)
        embedding = self._embed(torch.cat([tokens[:, None], drafts], 1))
        logits, features, projected = self._verify(embedding, rows)
        # The draft made these rows from its own guesses at the features.
        before, own = features[:, :-1].flatten(0, 1), embedding[:, 1:].flatten(0, 1)
        self.draft.remember(before, own, self.cache, positions[:, 1:].flatten(), places[:, 1:].flatten())
        verdicts = settings[:, fed:, 3]
        settled = sampling.settle(drafts, draft_logits, logits, self.banned, settings[:, 0], verdicts, truncate)
        return *settled, features, *projected

    def _propose(self, tokens: Tensor, rows: Rows, settings: Tensor, truncate: bool) -> tuple[Tensor, Tensor]:
        features, head = self.draft.last_features(self.cache).index_select(0, rows.slots), self._steps[-1]
        assert head is not None
        drafts, logits = [], []
        by_step = zip(rows.positions.T.contiguous(), rows.places.T, settings.unbind(1), strict=False)
        for positions, places, own_settings in by_step:
            features = self.draft(features, self._embed(tokens), rows._replace(positions=positions, places=places))
            logits.append(head(features, rows))
            tokens, _ = sampling.draw(logits[-1], self.banned, own_settings, truncate)
            drafts.append(tokens)
        return torch.stack(drafts, 1), torch.stack(logits, 1)

    def _verify(self, embedding: Tensor, rows: Rows) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The logits, the draft's features, and each KDA layer's projected inputs, all [sequences, tokens, ...]."""
        shape, output = embedding.shape[:2], embedding.flatten(0, 1)
        table = rows.table.repeat_interleave(self.tokens_fed, 0)
        rows = Rows(self.cache, rows.slots, rows.positions.flatten(), rows.places.flatten(), table)
        sources, inputs, projected = self._depth.open(output), [], []
        for site, step in enumerate(self._steps):
            assert step is not None
            inputs.append(self._depth(sources, site, output))
            if isinstance(step, KDAStep):
                output, own = step.look_ahead(inputs[-1], rows)
                projected.append(own)
            else:
                output = step(inputs[-1], rows)
        parts = [*(inputs[site] for site in self.draft.mtp.taps), self._depth.last_mixture(sources)]
        return output.unflatten(0, shape), self.draft.fused(torch.cat(parts, 1)).unflatten(0, shape), projected

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.model.embed_tokens(tokens).to(self.dtype)
