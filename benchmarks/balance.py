"""The busiest rank as routing skews, with K3's experts on 64 ranks: `python -m benchmarks.balance PICTURE.png`.

The routing is simulated and the planner is the one that training uses. It needs no GPU.
"""

import sys
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

import k3lab
from k3lab.model import ModelConfig
from k3lab.ops.placement import Placement, place_experts

RANKS, TOKENS, VALUE_BYTES = 64, 8192, 2
SPREADS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5, 4.0)
DRAWS = 9


class Busiest(NamedTuple):
    """Each is the largest over the ranks."""

    load: float  # In ranks' shares of the assignments.
    buffer_gb: float
    copies: int


def draw_loads(config: ModelConfig, spread: float) -> Tensor:
    """[ranks, experts of a rank]. Log-popularity is normal with this deviation, and all ranks route alike."""
    gumbel = -torch.empty(TOKENS, config.num_experts).exponential_().log()
    chosen = (spread * torch.randn(config.num_experts) + gumbel).topk(config.num_experts_per_token).indices
    return RANKS * chosen.flatten().bincount(minlength=config.num_experts).view(RANKS, -1)


def busiest(config: ModelConfig, loads: Tensor, balanced: bool) -> Busiest:
    """The buffers are for the rows received and, if balanced, for the rank's experts beside as many copies."""
    placement = place_experts(loads) if balanced else Placement.at_home(loads)
    rows, width = int(placement.allocation(loads).sum(1).max()), config.routed_expert_hidden_size or config.hidden_size
    matrix_rows = 2 * loads.size(1) * 3 * config.moe_intermediate_size if balanced else 0
    return Busiest(
        load=rows / (TOKENS * config.num_experts_per_token),
        buffer_gb=(rows + matrix_rows) * width * VALUE_BYTES / 1e9,
        copies=int((placement.taken > 0).sum(1).max()),
    )


def violation(loads: Tensor) -> float:
    return float(loads.max() / loads.float().mean()) - 1


def draw(violations: list[float], methods: dict[str, list[Busiest]], picture: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    labels = {"load": "busiest rank's load, in shares", "buffer_gb": "busiest rank's buffers, GB"}
    for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, results in methods.items():
            axes.loglog(violations, [getattr(result, field) for result in results], "o", markersize=3, label=name)
        axes.set(xlabel="hottest expert's load / mean − 1", ylabel=label)
        axes.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        axes.set_xticks([0.2, 1, 5, 20, 55], ["0.2", "1", "5", "20", "55"])
        axes.minorticks_off()
        axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main(picture: str) -> None:
    torch.manual_seed(0)
    config = k3lab.load_recipe("pretrain/k3", ["data.train=none"]).model
    groups = {f"{spread:g}": [draw_loads(config, spread) for _ in range(DRAWS)] for spread in SPREADS}
    worst = torch.zeros(config.num_experts, dtype=torch.int64)
    worst[: config.num_experts_per_token] = RANKS * TOKENS
    groups["The same neighbours for every token"] = [worst.view(RANKS, -1)]

    print("| Spread | Hottest expert | All-to-all: load | Buffers | Balanced: load | Buffers | Copies |")
    print("|---|---|---|---|---|---|---|")
    violations: list[float] = []
    methods: dict[str, list[Busiest]] = {"all_to_all": [], "balanced": []}
    for name, draws in groups.items():
        plain, balanced = ([busiest(config, loads, balanced) for loads in draws] for balanced in (False, True))
        violations += map(violation, draws)
        methods["all_to_all"] += plain
        methods["balanced"] += balanced
        cells = [f"{max(r.load for r in rs):.2f} | {max(r.buffer_gb for r in rs):.1f} GB" for rs in (plain, balanced)]
        copies = max(result.copies for result in balanced)
        print(f"| {name} | {max(map(violation, draws)):.1f} | {' | '.join(cells)} | {copies} |", flush=True)
    draw(violations, methods, picture)


if __name__ == "__main__":
    main(sys.argv[1])
