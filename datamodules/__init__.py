"""Shards, tokenizer, chat format and packing: from a user's data to batches."""

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.config import DataConfig, Source
from k3lab.datamodules.encoding import Encoded, encode_prompt
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.module import CaptionedImage, PackedDataModule
from k3lab.datamodules.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "CaptionedImage",
    "DataConfig",
    "DataError",
    "Encoded",
    "PackedDataModule",
    "Source",
    "Tokenizer",
    "encode_prompt",
]
