"""Whether the compiler or an export is tracing the code."""

import torch

# Determined's stock image has a torch from before 2.3.0, which gave this its public name.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
