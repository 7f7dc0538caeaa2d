"""Choosing the number types that are fast on this CPU. docs/speed.md has the measurements."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from unite.utils.errors import UserError

CPU_PRECISIONS = ("float32", "auto", "bfloat16", "int8")


class Precision(NamedTuple):
    """The number types in which a network computes."""

    dtype: torch.dtype = torch.float32  # the type of everything that `frozen` does not cover
    # The type of a frozen transformer's matrix products. With None, its modules run as they are.
    frozen: torch.dtype | None = None

    def __str__(self) -> str:
        dtype, frozen = (str(x).removeprefix("torch.") for x in self)
        if self.frozen is None or frozen == dtype != "float32":
            return dtype
        return f"{dtype}, with {frozen} by oneDNN for the frozen blocks"


def capabilities() -> Mapping[str, Any]:
    """Return the CPU's features. An old torch reports none, and so stays in float32."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def cpu_precision(choice: str) -> Precision:
    """Return the number types for `choice`, one of `CPU_PRECISIONS`, on this CPU.

    Raises:
        UserError: If this CPU or this torch has no kernels for the chosen type.
    """
    if choice == "float32":
        return Precision()
    if choice == "bfloat16":
        if not _has_bfloat16():
            raise _refusal(choice, "this CPU cannot compute in that type")
        return Precision(torch.bfloat16, torch.bfloat16)
    features = capabilities()
    if choice == "int8" and not features:
        raise _refusal(choice, f"torch {torch.__version__} is too old to be fast in that type")
    if choice == "int8" and not features.get("avx2"):
        raise _refusal(choice, "this CPU lacks AVX2, without which that type is slow")
    if not features.get("avx2"):
        return Precision()
    # Without bfloat16 instructions, that type is emulated, which is several times slower.
    dtype = torch.bfloat16 if features.get("avx512_bf16") else torch.float32
    # int8 is only a little faster than bfloat16, which keeps a run's score better.
    # AMD's CPUs before Zen 2, which have SSE4a and lack CLWB, are slower in int8.
    is_early_amd = features.get("sse4a") and not features.get("clwb")
    if choice == "auto" and (dtype == torch.bfloat16 or is_early_amd):
        return Precision(dtype, dtype)
    # torch's int8 product needs AVX-512 VNNI. oneDNN's product for uint8 inputs needs only AVX2.
    return Precision(dtype, torch.int8 if features.get("avx512_vnni") else torch.uint8)


def _has_bfloat16() -> bool:
    """Return whether oneDNN computes in bfloat16 on this CPU, if only by emulating it."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _refusal(choice: str, reason: str) -> UserError:
    return UserError(f"SPEED.CPU is {choice}, but {reason}. Add --set SPEED.CPU=auto.")
