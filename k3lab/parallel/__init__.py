"""Sharding, expert and context parallelism and memory policies, applied to a model from outside."""
