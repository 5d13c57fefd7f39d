"""Questions on a picture that must be cropped, zoomed or computed on."""

from k3lab.agents.environments.vision.task import Vision

__all__ = ["Vision"]
