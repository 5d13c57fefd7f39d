"""Building a page, which a browser then tries and looks at."""

from k3lab.agents.environments.web.task import Web

__all__ = ["Web"]
