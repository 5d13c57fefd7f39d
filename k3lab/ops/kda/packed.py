"""Arithmetic on bfloat16 tiles that stay packed two to a register.

Left to itself, the compiler gives each bfloat16 a whole register, and the gradient kernel spills. The float32 forms
serve the interpreter, which has no assembly.
"""

import triton
import triton.language as tl

PACKED_FMA = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
UNPACKING_FMA = tl.constexpr("""{
    .reg .b32 low, high;
    shl.b32 low, $4, 16;
    and.b32 high, $4, 0xFFFF0000;
    fma.rn.f32 $0, $2, low, $5;
    fma.rn.f32 $1, $3, high, $6;
}""")


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in b's dtype."""
    if b.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(PACKED_FMA, "=r,r,r,r", [a.to(b.dtype), b, c], b.dtype, True, pack=2)
    else:
        result = a * b + c
    return result


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return fma(a, b, tl.zeros_like(b))


@triton.jit
def wide_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in float32, with b unpacked only here."""
    if b.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(UNPACKING_FMA, "=&r,=&r,r,r,r,r,r", [a, b, c], tl.float32, True, pack=2)
    else:
        result = a * b + c
    return result


@triton.jit
def after(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`x`, made to depend on `a` and `b`. ptxas puts off sums that no product waits for, and spills their terms."""
    return fma(tl.zeros_like(x), a, fma(tl.zeros_like(x), b, x))
