"""vLLM's Marlin kernel on random 4-bit weights.

The weights are laid out here, since Marlin's own repacker needs a newer driver than its GEMM does.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

import optional

# vLLM's numbers for its element types: exponent and mantissa bits, sign, bias, finiteness and NaN's form.
E2M1 = 2 | 1 << 8 | 1 << 16 | 1 << 49
UINT4_LESS_8 = 4 << 8 | 8 << 17 | 1 << 50
E2M1_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
GROUPS = {"nvfp4": 16, "mxfp4": 32, "int4": 128}


def _pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """`[N, K]` codes as `[K/16, 2 N]` words. A word is one lane's share of a 16 x 16 fragment."""
    n, k = codes.shape
    # N is a run of 64, a fragment, a half of it and a row.
    # K is a fragment, a half of it, a lane and an element of a pair.
    split = codes.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2)
    nibbles = split.permute(4, 0, 3, 6, 1, 7, 2, 5).reshape(k // 16, -1, 2)
    return (nibbles[..., 0] | nibbles[..., 1] << 4).contiguous().view(torch.int32)


def _order_scales(scales: torch.Tensor, in_bytes: bool) -> torch.Tensor:
    """`[N, groups]` scales as `[groups, N]`, each 64 transposed, and bytes in the order of their widening."""
    n, groups = scales.shape
    ordered = scales.t().reshape(-1, 8, 8).transpose(1, 2)
    if in_bytes:
        ordered = ordered.reshape(-1, 2, 2).transpose(1, 2)
    return ordered.reshape(groups, n).contiguous()


def linear(a: torch.Tensor, n: int, format_name: str) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
    """A function that multiplies `a` by `n` random rows, and the first row of its result in f32."""
    (m, k), group = a.shape, GROUPS[format_name]
    codes = torch.randint(16, (n, k), device=a.device, dtype=torch.uint8)
    # Every format holds these powers of two exactly.
    exponents = torch.randint(-3, 0, (n, k // group), device=a.device)
    levels = torch.tensor(range(-8, 8) if format_name == "int4" else E2M1_VALUES, device=a.device)
    products = (levels[codes.int()] * a[0].float()).view(n, -1, group).sum(dim=2)
    first_row = (products * exponents.float().exp2()).sum(dim=1)

    kind, global_scale = E2M1, None
    if format_name == "int4":
        kind, scales = UINT4_LESS_8, _order_scales(exponents.float().exp2().bfloat16(), False)
    elif format_name == "mxfp4":
        scales = _order_scales((exponents + 127).to(torch.uint8), True).view(torch.float8_e8m0fnu)
    else:
        # A byte is the five exponent bits and the top three mantissa bits of 2⁷ times the scale in f16.
        # The global scale undoes that, and the 2⁻¹²⁶ that the codes are left with as bf16.
        scales = _order_scales(((exponents + 7 + 15) << 3).to(torch.uint8), True).view(torch.float8_e4m3fn)
        global_scale = torch.full((1,), 2.0 ** (126 - 7), device=a.device)
    packed, multiply = _pack_codes(codes), optional.load("marlin").marlin_gemm
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count
    locks = torch.zeros(sms, device=a.device, dtype=torch.int32)
    operands = (a, None, packed, None, scales, global_scale, None, locks)
    # As in vLLM, splits are added in f32 and without atomics.
    return lambda: multiply(*operands, kind, m, n, k, False, True, False), first_row
