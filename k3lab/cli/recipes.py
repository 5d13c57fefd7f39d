"""`recipes`: the built-in recipes, a line each. Also the arguments of every command that takes a recipe."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from k3lab.config.files import DEFAULT_RECIPE, FRAGMENTS, RECIPES, built_ins, read_yaml

if TYPE_CHECKING:
    from k3lab.config.recipe import Draft


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fragments", action="store_true", help="list the fragments that a recipe can extend")


def run(args: argparse.Namespace) -> None:
    files = built_ins(FRAGMENTS if args.fragments else RECIPES)
    width = max(map(len, files))
    for name, file in files.items():
        description = " ".join(read_yaml(file).get("description", "").split())
        print(f"{name:<{width}}  {description}".rstrip())


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    recipe_help = f"a YAML file, or a name from `k3lab recipes` (default: {DEFAULT_RECIPE})"
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=recipe_help)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.max_steps=100")


def draft_from(args: argparse.Namespace) -> "Draft":
    from k3lab.config.recipe import read_recipe

    words = [args.recipe, *args.overrides] if args.recipe is not None else args.overrides
    if words and ("=" not in words[0] or (words[0].endswith((".yaml", ".yml")) and Path(words[0]).is_file())):
        return read_recipe(words[0], words[1:])
    return read_recipe(DEFAULT_RECIPE, words)
