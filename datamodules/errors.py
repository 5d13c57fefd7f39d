"""The error that names a fault in a user's data."""


class DataError(ValueError):
    """Data, or a setting that describes it, cannot be used. The message names the cause."""
