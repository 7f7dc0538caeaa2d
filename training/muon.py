"""The Muon optimiser (Jordan et al., 2024), with AdamW for the parameters that are no matrices.

torch's and timm's own compute in bfloat16, in which many CPUs are very slow.
"""

from typing import Any

import torch
from torch import Tensor

_STEP_SIZE = 0.3  # the root mean square of a matrix's update at a rate of 1, which is near AdamW's
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # odd, of the fifth degree, and as steep at 0 as it can be


def is_matrix(parameter: Tensor) -> bool:
    """Return whether this is the weight of a linear layer, or of a conv that mixes channels."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 1


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1 and keep the singular vectors, by Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Steps a matrix along its orthogonalised momentum, so that weak directions are learned too.

    That applies in the groups whose `matrices` is true. The others take AdamW's step.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"betas": (momentum, 0.999), "matrices": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._update(parameter, parameter.grad, group)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        state, (first, second) = self.state[parameter], group["betas"]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
            if not group["matrices"]:
                state |= {"exp_avg_sq": torch.zeros_like(parameter), "step": torch.tensor(0.0)}
        momentum = state["exp_avg"].lerp_(gradient, 1 - first)
        if group["matrices"]:
            update = orthogonalised(momentum.flatten(1))
            return (_STEP_SIZE * max(update.shape) ** 0.5 * update).reshape(parameter.shape)
        n_steps = float(state["step"].add_(1))
        squares = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second**n_steps)
        return momentum / (1 - first**n_steps) / (squares.sqrt() + 1e-8)
