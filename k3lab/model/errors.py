"""The error for a model that cannot be built, loaded, exported or called as asked."""


class ModelError(ValueError):
    """An impossible setting, a checkpoint that does not fit, or input that the model cannot take."""
