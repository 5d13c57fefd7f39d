"""Recipes: YAML files and command-line overrides, merged and checked into typed objects.

Start at `k3lab.config.recipe`. Nothing is imported here, so that listing recipes does not wait for torch.
"""
