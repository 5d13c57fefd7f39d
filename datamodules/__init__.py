"""Shards, tokenizer, chat format and packing: from a user's data to batches."""

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.config import DataConfig, Source
from k3lab.datamodules.errors import DataError

__all__ = ["Batch", "DataConfig", "DataError", "Source"]
