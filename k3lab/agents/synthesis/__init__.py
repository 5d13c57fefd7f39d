"""New tasks from a corpus: an endpoint's model grows a graph of concepts, and writes problems on its nodes."""

from k3lab.agents.synthesis.author import Author
from k3lab.agents.synthesis.kinds import Exercises, Kind, Questions
from k3lab.agents.synthesis.writing import synthesise

__all__ = ["Author", "Exercises", "Kind", "Questions", "synthesise"]
