"""What every sublayer is told about the forward pass that it is part of."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from k3lab.model.cache import Continuation
from k3lab.ops.documents import Documents
from k3lab.ops.routing import Routing


class ExpertCounts(NamedTuple):
    load: Tensor  # [experts]: tokens routed to each.
    histogram: Tensor  # [experts, bins]: Quantile Balancing's table.


@dataclass
class Trace:
    """What a caller wants to learn from a forward pass: pass an empty container for each, and find it filled.

    Sublayers assign and never add, so the replay of activation checkpointing cannot count anything twice.
    """

    expert_counts: dict[nn.Module, ExpertCounts] | None = None  # By router.
    max_logits: dict[nn.Module, Tensor] | None = None  # By MLA layer: [heads].
    depth_weights: list[Tensor] | None = None  # By AttnRes site: [tokens, sources].
    routing: dict[nn.Module, Routing] | None = None  # By router.
    # By MLA layer, in a pass without a cache: both [tokens, heads, content + shared].
    queries_and_keys: dict[nn.Module, tuple[Tensor, Tensor]] | None = None


@dataclass(frozen=True)
class Context:
    documents: Documents
    token_mask: Tensor | None = None  # [tokens], false at padding, which statistics leave out.
    trace: Trace = field(default_factory=Trace)
    cache: Continuation | None = None
