"""`inspect`: a recipe resolved, with its parameters, FLOPs and memory. It reads no data and allocates no model."""

import argparse
import json

from k3lab.cli.recipes import add_recipe_arguments, draft_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    draft = draft_from(args)

    from k3lab.runs.costs import estimate_costs, format_bytes
    from k3lab.runs.inheritance import resolve

    recipe = resolve(draft, needs_data=False)
    costs = estimate_costs(recipe)
    if args.json:
        print(json.dumps({**vars(costs), "recipe": recipe.to_dict()}, indent=2))
        return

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
    print(recipe.to_yaml())
    print("\n".join(f"# {label:<11} {text}" for label, text in lines.items()))
