"""Continue a batch of prompts, token by token."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3lab.datamodules import Encoded, Tokenizer
from k3lab.errors import UserError
from k3lab.model import K3, Cache, Context
from k3lab.ops.documents import Documents
from k3lab.vision import ImageProcessor


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 takes the likeliest token.
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, got {self.max_new_tokens}")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature must be 0 or more, got {self.temperature}")
        if not 0 <= self.seed < 2**64:
            raise UserError(f"seed must be from 0 to 2**64 - 1, got {self.seed}")


class Generator:
    """Prompts are packed, never padded. A model with a mixer that has no cache recomputes each sequence whole."""

    def __init__(self, model: K3, tokenizer: Tokenizer, image_processor: ImageProcessor | None = None) -> None:
        self.model, self.tokenizer, self.image_processor = model, tokenizer, image_processor
        self.device = model.lm_head.weight.device

    def generate(self, prompts: Sequence[Encoded], sampling: Sampling | None = None) -> list[list[int]]:
        """Each prompt's new tokens, without the one that stopped it."""
        replies: list[list[int]] = [[] for _ in prompts]
        for index, token in self.stream(prompts, sampling):
            replies[index].append(token)
        return replies

    @torch.no_grad()
    def stream(self, prompts: Sequence[Encoded], sampling: Sampling | None = None) -> Iterator[tuple[int, int]]:
        """(index of the prompt, token) as each token is drawn."""
        if not prompts:
            return
        sampling = sampling or Sampling()
        limit = self.model.config.max_position_embeddings
        if (longest := max(len(prompt.ids) for prompt in prompts)) + sampling.max_new_tokens > limit:
            raise UserError(
                f"{longest} prompt tokens and {sampling.max_new_tokens} new ones exceed the model's limit of {limit}"
            )
        generator = torch.Generator().manual_seed(sampling.seed)
        cache = Cache() if self.model.supports_cache else None
        # What each unfinished sequence feeds to the model next: with a cache, only what the model has not seen.
        pending = dict(enumerate(self._embed(prompts)))
        for _ in range(sampling.max_new_tokens):
            tokens = _draw(self._next_logits(list(pending.values()), cache), sampling.temperature, generator)
            embeddings = self.model.embed(tokens.to(self.device)).split(1)
            going_on = []
            for place, (index, token) in enumerate(zip(list(pending), tokens.tolist(), strict=True)):
                if token in self.tokenizer.stop_ids:
                    del pending[index]
                    continue
                pending[index] = embeddings[place] if cache else torch.cat([pending[index], embeddings[place]])
                going_on.append(place)
                yield index, token
            if not pending:
                return
            if cache and len(going_on) < len(tokens):
                cache.select(going_on)

    def _embed(self, prompts: Sequence[Encoded]) -> Sequence[Tensor]:
        ids = torch.tensor([token for prompt in prompts for token in prompt.ids], device=self.device)
        features = None
        if patches := [prompt.patches for prompt in prompts if prompt.patches is not None]:
            if self.image_processor is None:
                raise UserError("prompts with pictures need the model's image processor")
            grids = torch.cat([prompt.grid_thws for prompt in prompts if prompt.grid_thws is not None])
            pixel_values = self.image_processor.normalize(torch.cat(patches).to(self.device))
            features = self.model.encode_images(pixel_values, grids)
        return self.model.embed(ids, features).split([len(prompt.ids) for prompt in prompts])

    def _next_logits(self, embeddings: list[Tensor], cache: Cache | None) -> Tensor:
        documents = Documents.from_lengths([len(sequence) for sequence in embeddings], self.device)
        hidden, _ = self.model.backbone(torch.cat(embeddings), Context(documents, cache=cache))
        # A vocabulary may be wider than its tokenizer; the surplus spells nothing.
        return self.model.lm_head(hidden[documents.offsets[1:] - 1])[:, : self.tokenizer.vocab_size].float().cpu()


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    scaled = (logits - logits.amax(-1, keepdim=True)).double() / temperature
    return torch.multinomial(scaled.softmax(-1), 1, generator=generator)[:, 0]
