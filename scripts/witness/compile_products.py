"""compile_products.py FOLDER: has Triton compile `products.py` to PTX, which needs no GPU.

For each case it writes NAME.ptx, and NAME.facts with a `key value` line for all that a launch must know.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

import products

# For each format: Triton's types of its values and of its scales, the elements of K in a step, how many
# stored elements that makes, and how many scales.
FORMATS = {
    "bf16": ("bf16", "u8", 64, 64, 0),
    "f16": ("fp16", "u8", 64, 64, 0),
    "e4m3": ("fp8e4nv", "u8", 128, 128, 0),
    "nvfp4": ("u8", "fp8e4nv", 256, 128, 16),
    "mxfp4": ("u8", "u8", 256, 128, 8),
}
# More than the pipeline's stages, so that each stage is used again.
STEPS = 5


@dataclass
class Case:
    name: str
    capability: int
    format: str
    kernel: Any
    # M, N and K.
    sizes: tuple[int, int, int]
    tile: tuple[int, int]
    # The types of A, its scales, B and its scales.
    operands: list[str]
    constants: dict[str, Any]
    ctas: int = 1


def by_pointers(capability: int, format: str, tile_m: int = 128) -> Case:
    values, scales, depth, width, groups = FORMATS[format]
    sizes = (2 * tile_m, 256, STEPS * depth)
    constants = dict(n=256, steps=STEPS, tile_m=tile_m, tile_n=128, width=width, groups=groups)
    operands = 2 * [f"*{values}", f"*{scales}"]
    name = f"{format}_{tile_m}x128"
    return Case(name, capability, format, products.by_pointers, sizes, (tile_m, 128), operands, constants)


def by_tma(capability: int, tile_n: int) -> Case:
    sizes = (256, 2 * tile_n, STEPS * 256)
    operands = []
    for rows in (128, tile_n):
        operands += [f"tensordesc<u8[{rows},128]>", f"tensordesc<fp8e4nv[1,{rows // 128},4,2,256]>"]
    constants = dict(n=2 * tile_n, steps=STEPS, tile_m=128, tile_n=tile_n)
    name = f"nvfp4_tma_128x{tile_n}"
    return Case(name, capability, "nvfp4", products.by_tma, sizes, (128, tile_n), operands, constants)


def one_tile(m: int, n: int, shape: str) -> Case:
    def tensor_map(element: str, box: list[int], swizzle: int, divided_along: int | None) -> str:
        ctas = [[int(axis == divided_along) for axis in range(len(box))]] if m == 256 else []
        return (
            f"tensordesc<{element}{box},{gl.NVMMASharedLayout(swizzle, 8, rank=len(box), cga_layout=ctas)!r}>"
        )

    # A pair divides A, A's scales and B. Both CTAs need all of B's scales.
    operands = [
        tensor_map("u8", [m, 128], 128, 0),
        tensor_map("fp8e4nv", [1, m // 128, 4, 2, 256], 0, 1),
        tensor_map("u8", [n, 128], 128, 0),
        tensor_map("fp8e4nv", [1, n // 128, 4, 2, 256], 0, None),
    ]
    name, constants = f"nvfp4_gluon_{m}x{n}_{shape}", dict(m=m, n=n, shape=shape)
    return Case(name, 100, "nvfp4", products.one_tile, (m, n, 256), (m, n), operands, constants, m // 128)


def cases() -> list[Case]:
    return [
        *(by_pointers(90, format) for format in ("bf16", "e4m3")),
        *(by_pointers(100, format) for format in FORMATS),
        by_pointers(100, "bf16", tile_m=64),
        by_tma(100, 128),
        by_tma(100, 256),
        one_tile(128, 128, "16x256b"),
        one_tile(128, 256, "16x256b"),
        one_tile(256, 128, "32x32b"),
        *(by_pointers(120, format) for format in ("bf16", "nvfp4", "mxfp4")),
        by_tma(120, 128),
    ]


def write(case: Case, folder: Path) -> None:
    types = [*case.operands, "*fp32"]
    signature = dict(zip(case.kernel.arg_names, types + len(case.constants) * ["constexpr"], strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, it in enumerate(types) if it.startswith("*")}
    source = (GluonASTSource if case.kernel.is_gluon() else ASTSource)(
        case.kernel, signature, case.constants, aligned
    )
    options = dict(num_warps=4, num_stages=3, num_ctas=case.ctas, ptx_version=88)
    compiled = triton.compile(source, target=GPUTarget("cuda", case.capability, 32), options=options)
    facts = {
        "capability": case.capability,
        "format": case.format,
        **dict(zip(("m", "n", "k", "tile_m", "tile_n"), case.sizes + case.tile, strict=True)),
        "ctas": case.ctas,
        "threads": 32 * compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
    }
    # Triton chooses each tensor map's swizzle, and with it the box.
    for index, tensor_map in enumerate(compiled.metadata.tensordesc_meta or []):
        facts[f"swizzle_{index}"] = tensor_map["swizzle"]
        facts[f"box_{index}"] = " ".join(map(str, reversed(tensor_map["block_size"])))
    name = f"sm{case.capability}_{case.name}"
    (folder / f"{name}.ptx").write_text(compiled.asm["ptx"])
    (folder / f"{name}.facts").write_text("".join(f"{key} {value}\n" for key, value in facts.items()))


if __name__ == "__main__":
    for each in cases():
        write(each, Path(sys.argv[1]))
