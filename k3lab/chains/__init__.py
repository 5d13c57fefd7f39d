"""Chains: recipes in stages that start from each other, such as a cold start, its experts and their student."""
