"""The scripted expert's kernels: Triton for a GPU, and PyTorch with few passes over memory for a CPU."""

from k3lab.agents.environments.kernels.operations import GAIN, Workload

_NORMALISED = "x * tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-5) * gain"
_TRITON = {
    "rms_norm": _NORMALISED,
    "gated_norm": f"{_NORMALISED} * tl.sigmoid(gate)",
    "situ_glu": "100 * (2 * tl.sigmoid(gate / 2) - 1) * tl.sigmoid(gate) * (2 * tl.sigmoid(up * 0.08) - 1)",
    "swiglu": "gate * tl.sigmoid(gate) * up",
}
_SCALED = "x * (x.norm(dim=-1, keepdim=True).square_() / x.shape[-1] + 1e-5).rsqrt_()"
_PYTORCH = {  # The two factors of the output.
    "rms_norm": f"{_SCALED}, gain",
    "gated_norm": f"({_SCALED}).mul_(gain), gate.sigmoid()",
    "situ_glu": "(gate / 4).tanh_().mul_(gate.sigmoid()).mul_(100), (up / 25).tanh_()",
    "swiglu": "torch.nn.functional.silu(gate), up",
}


def solution(workload: Workload) -> str:
    return triton_solution(workload) if workload.device == "cuda" else pytorch_solution(workload)


def pytorch_solution(workload: Workload, precision: str = "float32") -> str:
    names = workload.operation.inputs
    return f"""\
import torch


def kernel({", ".join(names)}, out):
    {", ".join(names)} = {", ".join(f"{name}.to(torch.{precision})" for name in names)}
    torch.mul({_PYTORCH[workload.name]}, out=out)
"""


def triton_solution(workload: Workload) -> str:
    names = workload.operation.inputs
    loads = (
        f"{name} = tl.load({name}_start + {'column' if name == GAIN else 'at'}, inside, other=0.0).to(tl.float32)"
        for name in names
    )
    body = "\n    ".join(loads)
    return f"""\
import triton
import triton.language as tl


@triton.jit
def one_row({", ".join(f"{name}_start" for name in names)}, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    {body}
    tl.store(out + at, {_TRITON[workload.name]}, inside)


def kernel({", ".join(names)}, out):
    width = out.shape[-1]
    block = triton.next_power_of_2(width)
    one_row[(out.numel() // width,)]({", ".join(names)}, out, width, block, num_warps=max(1, block // 512))
"""
