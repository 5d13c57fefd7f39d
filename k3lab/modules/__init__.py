"""LightningModules. They hold all that correct training needs, so they work in any `Trainer`."""

from k3lab.modules.draft import DraftConfig, DraftModule
from k3lab.modules.non_finite import NonFiniteLossError
from k3lab.modules.pretrain import TextModule, VisionLanguageModule
from k3lab.modules.step import StepReport

__all__ = ["DraftConfig", "DraftModule", "NonFiniteLossError", "StepReport", "TextModule", "VisionLanguageModule"]
