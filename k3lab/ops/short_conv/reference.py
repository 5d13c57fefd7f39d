"""The short convolution in plain PyTorch, as a sum of shifted copies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.ops.documents import Documents


def short_conv(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    *earlier_taps, current_tap = weight[:, 0].T.to(exact.dtype).contiguous()
    total = exact * current_tap
    for lag, tap in enumerate(reversed(earlier_taps), start=1):
        in_document = documents.positions[:, None] >= lag
        total = torch.addcmul(total, exact.roll(lag, 0) * in_document, tap)
    return F.silu(total).to(x.dtype)
