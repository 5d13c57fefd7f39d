"""GPUs by their datasheets, in the SXM form and with the network of their maker's own servers."""

from typing import NamedTuple

GIB = 2**30


class Card(NamedTuple):
    """Rates are per second and per GPU, in one direction."""

    memory: float
    flops: float  # Dense bfloat16.
    link: float  # To the other GPUs of its node.
    network: float  # To other nodes.
    host: float  # To host memory.


CARDS = {
    "a100": Card(80 * GIB, 312e12, 300e9, 25e9, 32e9),
    "h100": Card(80 * GIB, 989e12, 450e9, 50e9, 64e9),
    "h200": Card(140 * GIB, 989e12, 450e9, 50e9, 64e9),
    "b200": Card(180 * GIB, 2250e12, 900e9, 50e9, 64e9),
}
