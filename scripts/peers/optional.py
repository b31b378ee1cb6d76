"""The peers that PyTorch does not have. Each is loaded when a case first asks for it, if it is installed."""

from __future__ import annotations

import importlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import torch

from contest import describe

# vLLM's compiled libraries are loaded alone, since importing the package needs one exact version of PyTorch.
VLLM_LIBRARIES = {
    "flash3": ("vllm_flash_attn/_vllm_fa3_C.abi3.so", "_vllm_fa3_C"),
    "flashmla": ("_flashmla_C.abi3.so", "_flashmla_C"),
    "marlin": ("_C_stable_libtorch.abi3.so", "_C"),
}
MODULES = {"flash4": "flash_attn.cute", "quack": "quack.gemm_interface"}

# The peers that were asked for and could not be loaded, each with the reason.
missing: dict[str, str] = {}


def _load_from_vllm(library: str, namespace: str) -> Any:  # noqa: ANN401
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("vllm is not installed")
    torch.ops.load_library(str(Path(spec.submodule_search_locations[0]) / library))
    return getattr(torch.ops, namespace)


@cache
def load(name: str) -> Any:  # noqa: ANN401
    """The peer's module or its namespace of operators, or `None` if it cannot be loaded."""
    try:
        if name in MODULES:
            return importlib.import_module(MODULES[name])
        return _load_from_vllm(*VLLM_LIBRARIES[name])
    except Exception as error:
        missing[name] = describe(error)
        return None


def is_available(name: str) -> bool:
    """Whether a peer is PyTorch's own, or can be loaded."""
    return name not in VLLM_LIBRARIES | MODULES or load(name) is not None
