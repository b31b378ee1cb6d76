"""Quantising a checkpoint in each published convention, and the dequantised twin that transformers runs.

Scales are made coarser by random factors, so that a decoder which reads the wrong one is far off.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Keys = dict[str, Any]
Tensors = dict[str, Tensor]
# Takes a tensor's name and its f32 values. It gives the tensors to store, and the values that they stand for.
Packer = Callable[[str, Tensor], tuple[Tensors, Tensor]]

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


@dataclass
class Scheme:
    config: Keys
    pack: Packer
    # The tensors to quantise.
    targets: str = r"_proj(\.weight)?$"
    # Whether the settings are in hf_quant_config.json alone, as in ModelOpt's older checkpoints.
    own_file: bool = False


def quantize(twin: Path, folder: Path, scheme: Scheme, extra: Tensors) -> None:
    """Writes the checkpoint in `twin` to `folder`, quantised, and leaves in `twin` what that stands for."""
    places: dict[str, str] = {}
    for path in sorted(twin.glob("*.safetensors")):
        stored, values = dict(extra), {name: it.clone() for name, it in load_file(path).items()}
        extra = {}
        for name, tensor in values.items():
            if re.search(scheme.targets, name):
                packed, values[name] = scheme.pack(name, tensor.float())
                stored |= packed
            else:
                stored[name] = tensor
        for to, tensors in ((folder, stored), (twin, values)):
            save_file(
                {name: it.contiguous() for name, it in tensors.items()}, to / path.name, {"format": "pt"}
            )
        places |= dict.fromkeys(stored, path.name)
    if len(set(places.values())) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = json.loads((twin / "config.json").read_text())
    if scheme.own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme.config}))
    else:
        config["quantization_config"] = scheme.config
    (folder / "config.json").write_text(json.dumps(config))


def coarser(scales: Tensor, most: float) -> Tensor:
    return scales * torch.empty_like(scales).uniform_(1, most)


def largest(x: Tensor, rows: int, columns: int) -> Tensor:
    """The largest magnitude in each block of the last two dimensions."""
    pooled = torch.nn.functional.max_pool2d(
        x.abs().reshape(-1, *x.shape[-2:]), (rows, columns), ceil_mode=True
    )
    return pooled.reshape(*x.shape[:-2], *pooled.shape[-2:])


def spread(scales: Tensor, like: Tensor, rows: int, columns: int) -> Tensor:
    """Each element's scale."""
    every = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return every[..., : like.shape[-2], : like.shape[-1]]


def fp8(by: str, suffix: str, dtype: torch.dtype = torch.float32) -> Packer:
    def pack(name: str, x: Tensor) -> tuple[Tensors, Tensor]:
        rows, columns = {"tensor": x.shape[-2:], "row": (1, x.shape[-1]), "block": (128, 128)}[by]
        scales = coarser(largest(x, rows, columns) / 440, 4).to(dtype)
        steps = spread(scales, x, rows, columns)
        codes = (x / steps).to(FP8)
        stored = {name: codes, name + suffix: scales.reshape(()) if by == "tensor" else scales}
        if by == "tensor":
            stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.125)
        return stored, codes.float() * steps

    return pack


def e2m1(x: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes, two in a byte, and their values."""
    magnitudes = torch.bucketize(x.abs().contiguous(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (magnitudes + 8 * (x < 0)).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[magnitudes] * x.sign()


def nvfp4(library: str, shared: bool = True) -> Packer:
    """With `shared`, a layer's Q, K and V have one global scale."""

    def pack(name: str, x: Tensor) -> tuple[Tensors, Tensor]:
        if not name.endswith("weight"):
            # These are gpt-oss's experts, [E, K, N].
            stored, values = pack("weight", x.mT)
            names = {"weight": name} | {f"weight_{it}": f"{name}_weight_{it}" for it in ("scale", "scale_2")}
            return {
                to: stored[it].mT if stored[it].ndim else stored[it] for it, to in names.items()
            }, values.mT
        own = coarser(x.abs().max() / 2688, 4)
        factor = torch.tensor(1 / 2688) if shared and "self_attn" in name else own
        scales = (largest(x, 1, 16) / 6 / factor).clamp(2**-9, 448).to(FP8)
        steps = spread(scales, x, 1, 16) * factor
        codes, values = e2m1(x / steps)
        module, stored = name.removesuffix("weight"), {f"{name}_scale": scales}
        if library == "modelopt":
            stored |= {name: codes, f"{name}_scale_2": factor, f"{module}input_scale": torch.tensor(0.125)}
        else:
            stored |= {f"{name}_packed": codes, f"{name}_global_scale": 1 / factor.reshape(1)}
            stored[f"{module}input_global_scale"] = torch.tensor([8.0])
        return stored, values * steps

    return pack


def mxfp4(name: str, x: Tensor) -> tuple[Tensors, Tensor]:
    is_experts = not name.endswith("weight")
    x = x.mT if is_experts else x
    exponents = coarser(largest(x, 1, 32) / 6, 2).log2().round()
    steps, scales = spread(exponents.exp2(), x, 1, 32), (exponents + 127).to(torch.uint8)
    codes, values = e2m1(x / steps)
    if not is_experts:
        return {f"{name}_packed": codes, f"{name}_scale": scales}, values * steps
    blocks = codes.reshape(*scales.shape, 16)
    twin = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, twin.detach()


def words(nibbles: Tensor, order: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6, 7)) -> Tensor:
    """Packs each 8 neighbours of a row. From the low end, a word holds those in `order`."""
    eights = nibbles.long().reshape(nibbles.shape[0], -1, 8)[..., order]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def int4(packing: str, size: int, dtype: torch.dtype, symmetric: bool = False) -> Packer:
    """A `size` of -1 gives each row one scale."""

    def pack(name: str, x: Tensor) -> tuple[Tensors, Tensor]:
        group = size if size > 0 else x.shape[1]
        scales = coarser(largest(x, 1, group) / 7, 1.5).to(dtype)
        zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(5, 12, scales.shape)
        steps, offsets = spread(scales, x, 1, group), spread(zeros, x, 1, group)
        codes = ((x / steps).round() + offsets).clamp(0, 15)
        if packing == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            stored = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
        elif packing == "gptq":
            stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T}
            stored["g_idx"] = torch.arange(x.shape[1], dtype=torch.int32) // group
            stored["bias"] = torch.zeros(x.shape[0], dtype=dtype)
        else:
            stored = {
                "weight_packed": words(codes),
                "weight_scale": scales,
                "weight_shape": torch.tensor(x.shape),
            }
            if not symmetric:
                stored["weight_zero_point"] = words(zeros.T).T
        module = name.removesuffix("weight")
        return {module + kind: it for kind, it in stored.items()}, (codes - offsets) * steps

    return pack


def compressed(packing: str, ignore: tuple[str, ...] = (), **weights: object) -> Keys:
    """The config that compressed-tensors writes."""
    return {
        "quant_method": "compressed-tensors",
        "format": f"{packing}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": ["lm_head", *ignore],
        "sparsity_config": {},
        "transform_config": {},
    }


FP8_BLOCKS = Scheme(
    {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    fp8("block", "_scale_inv"),
)
FP8_MODELOPT = Scheme(
    {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
    fp8("tensor", "_scale"),
    own_file=True,
)
# The first layer's K is ignored, so its Q, K and V cannot be one operand.
FP8_ROWS = Scheme(
    compressed("float", (r"re:.*\.0\.self_attn\.k_proj",), type="float", num_bits=8, strategy="channel"),
    fp8("row", "_scale", torch.bfloat16),
    targets=r"(?<!\.0\.self_attn\.k)_proj\.weight$",
)
MODELOPT_NVFP4: Keys = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
NVFP4 = Scheme(MODELOPT_NVFP4, nvfp4("modelopt"))
NVFP4_OWN_SCALES = Scheme(MODELOPT_NVFP4, nvfp4("modelopt", shared=False))
NVFP4_COMPRESSED = Scheme(
    compressed("nvfp4-pack", type="float", num_bits=4, strategy="tensor_group", group_size=16),
    nvfp4("compressed-tensors"),
)
MXFP4_EXPERTS = Scheme(
    {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    mxfp4,
    targets=r"_proj$",
)
MXFP4_COMPRESSED = Scheme(
    compressed("mxfp4-pack", type="float", num_bits=4, strategy="group", group_size=32), mxfp4
)
AWQ = Scheme(
    {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
    int4("awq", 64, torch.float16),
)
GPTQ = Scheme(
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False, "lm_head": True},
    int4("gptq", 128, torch.float16),
    targets=r"(_proj|lm_head)\.weight$",
)
INT4_TEXT = Scheme(
    compressed(
        "pack",
        ("re:vision_tower.*",),
        type="int",
        num_bits=4,
        strategy="group",
        group_size=32,
        actorder="weight",
    ),
    int4("compressed-tensors", 32, torch.bfloat16, symmetric=True),
    targets=r"language_model.*_proj\.weight$",
)
INT4_ZERO_POINTS = Scheme(
    compressed("pack", type="int", num_bits=4, strategy="channel", symmetric=False),
    int4("compressed-tensors", -1, torch.bfloat16),
)
