"""The error that stands for a user's mistake."""


class UserError(ValueError):
    """A mistake in a recipe, a command or a folder. The command line prints it without a traceback."""
