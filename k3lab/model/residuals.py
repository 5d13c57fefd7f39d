"""Attention Residuals: each sublayer reads a softmax mixture of earlier results, not their plain sum."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from k3lab.model.config import ModelConfig
from k3lab.model.layers import RMSNorm
from k3lab.ops.attn_res import depth_stream
from k3lab.ops.rms_norm.reference import widened


class Site(nn.Module):
    """The parameters with which one sublayer, or the output, reads the stream: RMS(Σᵢ softmaxᵢ(w · RMS(vᵢ)) vᵢ)."""

    def __init__(self, config: ModelConfig, attends: bool) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if attends:
            self.query = nn.Parameter(torch.zeros(config.hidden_size))  # A uniform average to begin with.
            self.key_gain = nn.Parameter(torch.ones(config.hidden_size))


class Stream(Protocol):
    """What the layers have written so far. Sites read it in order, with one write between two reads."""

    def read(self) -> Tensor:
        """The next site's input: its mixture, normalised."""

    def write(self, output: Tensor, /) -> None: ...

    def mixture(self) -> Tensor:
        """The next site's mixture before the norm."""

    def weights(self) -> Tensor:
        """[tokens, sources]: the share of each source in that mixture."""


def open_stream(embedding: Tensor, sites: Sequence[Site], sublayers_per_block: Sequence[int] | None) -> Stream:
    if sublayers_per_block is None:
        return PlainStream(embedding, sites)
    gains = torch.stack([site.norm.weight for site in sites])
    return depth_stream(embedding, site_queries(sites), gains, sublayers_per_block, sites[0].norm.eps)


def site_queries(sites: Sequence[Site]) -> Tensor:
    """w · (γ ⊙ v̂) = (w ⊙ γ) · v̂, so a source is normalised once for all sites."""
    return widened(torch.stack([site.query for site in sites])) * torch.stack([site.key_gain for site in sites])


class PlainStream:
    """The baseline: one running sum."""

    def __init__(self, embedding: Tensor, sites: Sequence[Site]) -> None:
        self._total = embedding
        self._sites = list(sites)

    def read(self) -> Tensor:
        return self._sites[0].norm(self._total)

    def write(self, output: Tensor) -> None:
        self._total = self._total + output
        self._sites.pop(0)

    def mixture(self) -> Tensor:
        return self._total

    def weights(self) -> Tensor:
        return torch.ones(len(self._total), 1, device=self._total.device)
