"""`inspect`: a recipe resolved, with its parameters, FLOPs and memory. It reads no data and allocates no model."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from k3lab.cli.recipes import add_recipe_arguments, draft_from, is_chain

if TYPE_CHECKING:
    from k3lab.config.schema import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    draft = draft_from(args)

    from k3lab.chains.stages import read_chain
    from k3lab.runs.inheritance import resolve

    if not is_chain(draft.layers):
        recipe = resolve(draft, needs_data=False)
        print(json.dumps(_figures(recipe), indent=2) if args.json else _text(recipe))
        return
    stages = read_chain(draft).recipes()
    if args.json:
        print(json.dumps({"stages": {name: _figures(recipe) for name, recipe in stages.items()}}, indent=2))
    else:
        print("\n".join(f"--- # {name}\n{_text(recipe)}" for name, recipe in stages.items()))


def _figures(recipe: "Recipe") -> dict[str, Any]:
    from k3lab.runs.costs import estimate_costs

    return {**vars(estimate_costs(recipe)), "recipe": recipe.to_dict()}


def _text(recipe: "Recipe") -> str:
    from k3lab.runs.costs import estimate_costs, format_bytes

    costs = estimate_costs(recipe)
    memory = ", ".join(f"{part} {format_bytes(size)}" for part, size in costs.memory_bytes.items())
    lines = {
        "parameters": f"{costs.parameters:,} in the language model",
        "active": f"{costs.active_parameters:,} for each token",
        "besides": f"{costs.vision_parameters:,} in vision, {costs.mtp_parameters:,} in multi-token prediction",
        "trained": f"{costs.trainable_parameters:,}",
        "tokens": f"{costs.tokens_per_step:,} a step on each device, for {recipe.max_steps:,} steps",
        "FLOPs": f"{costs.flops_per_token:.3g} to train on a text token, in documents of {recipe.data.seq_len:,}",
        "memory": f"about {format_bytes(sum(costs.memory_bytes.values()))} on each device: {memory}",
    }
    # As comments, so that the whole output is a recipe.
    return "\n".join([recipe.to_yaml(), *(f"# {label:<11} {text}" for label, text in lines.items())])
