"""From a user's files to shards: what `k3lab data pack` runs."""

from k3lab.datamodules.convert.options import PackOptions
from k3lab.datamodules.convert.packing import PackReport, pack

__all__ = ["PackOptions", "PackReport", "pack"]
