import io

import numpy as np
import torch
from PIL import Image

from k3lab.vision import VisionConfig

SMALL = VisionConfig(
    vt_num_hidden_layers=2,
    vt_hidden_size=32,
    vt_intermediate_size=48,
    vt_num_attention_heads=2,
    qkv_hidden_size=32,
    init_pos_emb_height=5,
    init_pos_emb_width=7,
)
# Unsorted, with a clip, the smallest image, and equal lengths from different shapes.
GRIDS = torch.tensor([(1, 4, 6), (3, 2, 4), (1, 2, 2), (1, 10, 4), (1, 6, 4), (1, 2, 4)])


def random_patches(grids):
    return torch.rand(int(grids.prod(1).sum()), 3, 14, 14) * 2 - 1


def noise(width, height, channels=3, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_video(path, frames=20, rate=10, size=(64, 48)):
    """Frame n is gray at level 10 n, with a white square at its top left."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=rate)
        stream.width, stream.height = size
        for n in range(frames):
            image = Image.new("RGB", size, (10 * n,) * 3)
            image.paste("white", (0, 0, 16, 16))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path
