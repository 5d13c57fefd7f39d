"""MXFP4, in which the released checkpoint stores its routed experts."""

import torch
from torch import Tensor

from k3lab.model.errors import ModelError

GROUP_SIZE = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode_mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    """[out, in] float32 from two 4-bit codes a byte (low nibble first) and one exponent for every 32 values."""
    if packed.dtype != torch.uint8 or scale.dtype != torch.uint8:
        raise ModelError(f"MXFP4 codes and scales are uint8, got {packed.dtype} and {scale.dtype}")
    if packed.shape[:-1] != scale.shape[:-1] or 2 * packed.size(-1) != GROUP_SIZE * scale.size(-1):
        raise ModelError(f"MXFP4 codes {list(packed.shape)} do not fit their scales {list(scale.shape)}")
    values = torch.tensor([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)], device=packed.device)
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2).int()
    groups = values[codes].unflatten(-1, (-1, GROUP_SIZE))
    return (groups * scale.view(torch.float8_e8m0fnu).float().unsqueeze(-1)).flatten(-2)
