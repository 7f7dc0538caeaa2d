"""Report the training losses, and keep a diverged model out of checkpoints."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from determined.pytorch import MetricReducer, PyTorchCallback
from torch import Tensor, nn

from unite.training.objective import Step
from unite.training.state import TrialState


class TrainingLosses(MetricReducer):
    """This keeps each step's losses on the device until the report, so no step waits for them."""

    def __init__(
        self, loss_factors: Mapping[str, float], across_tasks: Iterable[str], with_weights: bool
    ) -> None:
        self._factors, self._with_weights = loss_factors, with_weights
        self._names = [*loss_factors, *across_tasks]
        self.non_finite: tuple[str, int] | None = None  # the first such task and step
        self.reset()

    def reset(self) -> None:
        self._losses: dict[int, Tensor] = {}
        self._cosines: dict[str, list[Tensor]] = defaultdict(list)
        self._rates: Mapping[str, float] = {}

    def add(self, step: int, results: Step, rates: Mapping[str, float]) -> None:
        self._losses[step] = torch.cat([results.losses, results.weights])
        for name, cosine in results.cosines.items():
            self._cosines[name].append(cosine)
        self._rates = rates

    def per_slot_reduce(self) -> None:
        """Do nothing, since every slot already has the global batch's values."""

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> dict[str, float]:
        """Return the mean losses, weights and cosines since the last report, and the last rates."""
        by_step = torch.stack(list(self._losses.values())).cpu().double()
        losses, weights = (x.contiguous() for x in by_step.tensor_split([len(self._names)], dim=1))
        if bad := (~losses.isfinite()).nonzero().tolist():
            self.non_finite = (self._names[bad[0][1]], list(self._losses)[bad[0][0]])
        means = dict(zip(self._names, losses.mean(0).tolist(), strict=True))
        report = {"loss": sum(factor * means[task] for task, factor in self._factors.items())}
        report |= {f"{task}_loss": loss for task, loss in means.items()}
        if self._with_weights:
            names = (f"{task}_weight" for task in self._factors)
            report |= zip(names, weights.mean(0).tolist(), strict=True)
        for name, cosines in self._cosines.items():
            if not math.isnan(mean := torch.stack(cosines).nanmean().item()):
                report[name] = mean
        return {**report, **self._rates}


class Guard(PyTorchCallback):
    """This ends a trial whose losses or weights are not finite.

    Determined reports before it validates or saves, so a check at each report is in time.
    """

    def __init__(
        self,
        state: TrialState,
        net: nn.Module,
        losses: TrainingLosses,
        allgather: Callable[[Any], list[Any]],
        give_up: Callable[[int, str], NoReturn],
    ) -> None:
        self._state, self._net, self._losses = state, net, losses
        self._allgather, self._give_up = allgather, give_up

    def on_training_workload_end(self, avg_metrics: Any, batch_metrics: Any) -> None:
        if self._losses.non_finite:
            task, step = self._losses.non_finite
            self._diverged(f"The {task} loss is not finite at step {step}")
        # No loss reflects the last step's update yet, so check the weights too.
        state: dict[str, Tensor] = dict(self._net.named_buffers())
        state = {k: p for k, p in self._net.named_parameters() if p.requires_grad} | state
        broken = next((key for key, tensor in state.items() if not tensor.isfinite().all()), None)
        if broken := next(filter(None, self._allgather(broken)), None):
            self._diverged(f"{broken} is not finite after step {self._state.step}")

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if name.endswith("_loss") and name != "validation_loss" and not math.isfinite(value):
                task = name.removesuffix("_loss")
                self._diverged(
                    f"The {task} validation loss is not finite at step {self._state.step}"
                )

    def _diverged(self, finding: str) -> NoReturn:
        self._give_up(
            self._state.step,  # the recipes' log policy looks for the first two words
            f"Training diverged. {finding}, so this model was not saved. "
            "Lower BASE_LR, a group's factor or MTL.LOSS_FACTORS.",
        )
