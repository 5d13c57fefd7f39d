"""From the referee's verdict to a reward: a half at the expert's speed, and 1 at the roofline."""

from collections.abc import Mapping
from typing import Any

MIN_HEADROOM = 0.2  # of the expert's time. Where it is nearer the roofline than that, noise would decide the reward.


def reward(verdict: Mapping[str, Any]) -> float:
    if "seconds" not in verdict:
        return 0.0
    kernel, expert, roofline = (verdict["seconds"][name] for name in ("kernel", "expert", "roofline"))
    if kernel >= expert:
        return 0.5 * expert / kernel
    return min(1.0, 0.5 + 0.5 * (expert - kernel) / max(expert - roofline, MIN_HEADROOM * expert))


def describe(verdict: Mapping[str, Any]) -> str:
    if "seconds" not in verdict:
        return f"{verdict['verdict']}: {verdict['reason']}"
    times = ", ".join(f"{name} {seconds * 1e6:.0f} µs" for name, seconds in verdict["seconds"].items())
    return f"{verdict['verdict']}: {times}"
