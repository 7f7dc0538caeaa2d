"""Which arithmetic a CPU is good at. docs/speed.md has the measurements."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

CPU_PRECISIONS = ("float32", "auto", "bfloat16", "int8")


class Precision(NamedTuple):
    dtype: torch.dtype = torch.float32  # of all but those below
    # Of a frozen transformer's matrix products. With none, its modules run as they are.
    frozen: torch.dtype | None = None


def capabilities() -> Mapping[str, Any]:
    """An old torch does not tell, and so keeps to float32."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def cpu_precision(choice: str) -> Precision:
    """Without its own instructions, bfloat16 is emulated, at a fraction of the rate."""
    if choice == "float32":
        return Precision()
    if choice == "bfloat16":
        return Precision(torch.bfloat16, torch.bfloat16)
    has = capabilities()
    dtype = torch.bfloat16 if has.get("avx512_bf16") else torch.float32
    # torch's signed product needs that very VNNI. oneDNN has one for unsigned inputs on any AVX2.
    if choice == "int8" and has.get("avx2") and not has.get("avx512_vnni"):
        return Precision(dtype, torch.uint8)
    # int8 is a little faster than bfloat16, but can cost 0.3 mIoU.
    if choice == "int8" or (has.get("avx512_vnni") and dtype == torch.float32):
        return Precision(dtype, torch.int8)
    return Precision(dtype, dtype if has.get("avx2") else None)


def in_words(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
