"""The methods of TorchJD, which balance the tasks' gradients of the shared parameters."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from unite.tasks.balancing import Weighting
from unite.tasks.shared_parameters import SharedParameters
from unite.utils.errors import UserError
from unite.utils.extras import require
from unite.utils.parts import register


class GradientWeighting(Weighting):
    """Gives the shared parameters a weighted sum of the tasks' gradients, by a method of TorchJD.

    A task whose gradient is zero, as without a label in the batch, is left out. The methods keep
    no state between steps.
    """

    acts_only_on_shared = True
    method: ClassVar[str]  # the class in torchjd.aggregation
    arguments: ClassVar[Mapping[str, Any]] = {}  # of its constructor
    solvers: ClassVar[tuple[str, ...]] = ()  # the modules that it needs

    def __init__(self, n_tasks: int, **options: Any) -> None:
        super().__init__(n_tasks)
        require("torchjd", *self.solvers, needed_by="This MTL.WEIGHTING")
        from torchjd import aggregation

        if not hasattr(aggregation, self.method):
            raise UserError(
                "This MTL.WEIGHTING needs a newer TorchJD, and so torch 2.3.0 or later. Run: pip "
                "install --upgrade torchjd"
            )
        self._method = getattr(aggregation, self.method)(**self.arguments, **options)

    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        gramian, weights = shared.gramian().cpu(), torch.ones(len(losses), dtype=torch.float64)
        present = gramian.diagonal() > 0
        # An overflow passes on, for float16's scaler to skip the update, and no solver sees it.
        if present.any() and gramian.isfinite().all():
            weights[~present] = 0
            weights[present] = self.weights_for(gramian[present][:, present])
        weights = weights.to(losses)
        return shared.total_with(weights @ shared.jacobian()), weights

    def weights_for(self, gramian: Tensor) -> Tensor:
        """Return the tasks' weights for a float64 Gramian that has no zero on its diagonal."""
        # The weights do not depend on the scale, but TorchJD takes a small Gramian for zero.
        return self._method(gramian / gramian.trace())


@register("pcgrad")
class PCGrad(GradientWeighting):
    method = "PCGradWeighting"


@register("cagrad")
class CAGrad(GradientWeighting):
    method, solvers = "CAGradWeighting", ("cvxpy",)


@register("mgda")
class MGDA(GradientWeighting):
    method = "MGDAWeighting"
    arguments: ClassVar = {"epsilon": 1e-5, "max_iters": 1000}  # the defaults stop too early


@register("nash-mtl")
class NashMTL(GradientWeighting):
    """Solves Nash-MTL's equation G w = 1 / w, which is FairGrad's with alpha = 1.

    TorchJD's NashMTL stays at its first guess, in silence, where that guess harms a task.
    """

    method = "FairGradWeighting"
    arguments: ClassVar = {"alpha": 1.0}

    def weights_for(self, gramian: Tensor) -> Tensor:
        # The update does not depend on the gradients' lengths, and unit ones are easier to solve.
        lengths = gramian.diagonal().sqrt()
        weights = self._method(gramian / lengths.outer(lengths)) / lengths
        return weights / len(gramian) ** 0.5  # which gives the update the length 1


@register("upgrad")
class UPGrad(GradientWeighting):
    method, solvers = "UPGradWeighting", ("qpsolvers", "quadprog")


@register("dualproj")
class DualProj(GradientWeighting):
    method, solvers = "DualProjWeighting", ("qpsolvers", "quadprog")


@register("imtl-g")
class IMTLG(GradientWeighting):
    method = "IMTLGWeighting"


@register("aligned-mtl")
class AlignedMTL(GradientWeighting):
    method = "AlignedMTLWeighting"
