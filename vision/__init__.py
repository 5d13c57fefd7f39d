"""MoonViT-V2: from image and video files to tokens for a language model."""

from .config import VisionConfig
from .encoder import VisionEncoder
from .images import ImageError, image_size, open_image
from .processor import ImageProcessor
from .video import Frame, read_video

__all__ = [
    "Frame",
    "ImageError",
    "ImageProcessor",
    "VisionConfig",
    "VisionEncoder",
    "image_size",
    "open_image",
    "read_video",
]
