"""Shards, tokenizer, chat format and packing: from a user's data to batches."""

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.config import DataConfig, Source
from k3lab.datamodules.encoding import Encoded, as_media, encode_chat, encode_follow_up, encode_prompt
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.module import CaptionedImage, PackedDataModule
from k3lab.datamodules.replies import Reply, parse_reply
from k3lab.datamodules.samples import Media, Message, ToolCall
from k3lab.datamodules.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "CaptionedImage",
    "DataConfig",
    "DataError",
    "Encoded",
    "Media",
    "Message",
    "PackedDataModule",
    "Reply",
    "Source",
    "Tokenizer",
    "ToolCall",
    "as_media",
    "encode_chat",
    "encode_follow_up",
    "encode_prompt",
    "parse_reply",
]
