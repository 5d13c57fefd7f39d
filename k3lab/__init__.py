"""k3lab: train, change and question the Kimi K3 recipe."""
