"""A judge is a small model on frozen features, which checks the labels of unseen frames."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unite.tasks import Task

N_FOLDS = 5

_WIDTH, _STEPS, _BATCH = 256, 300, 1024
_SURE = 2.0  # log odds against a label, up to which it is not disputed
_POINT_WORTH = 0.25  # the share of a frame that a single point counts as
_BOTH_WAYS = 4  # a judge's own errors go one way, so two classes in each other's places count more


def fold_of(index: int, n_frames: int) -> int:
    """Return a frame's fold. Neighbours share one, as they often share a scene and its mistakes."""
    return index // max(n_frames // (4 * N_FOLDS), 1) % N_FOLDS


class Judge:
    """A judge is a small MLP that is trained, when constructed, to predict labels from features.

    `features` are N×C. `labels` are the same pixels' labels as one N×1 image, with any channels
    first.
    """

    def __init__(self, task: Task, features: Tensor, labels: Tensor) -> None:
        self.task = task
        last = nn.Linear(_WIDTH, task.n_outputs)
        self._net = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(features.shape[1], _WIDTH), nn.ReLU(), last
        )
        if (value := task.starting_output([labels])) is not None:
            nn.init.constant_(last.bias, value)
        self._taught = labels.unique() if task.class_names else torch.empty(0)
        optimiser = torch.optim.AdamW(self._net.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=_STEPS)
        for _ in range(_STEPS):
            batch = torch.randint(len(features), (min(_BATCH, len(features)),))
            output = self.outputs(features[batch, None].float())
            optimiser.zero_grad()
            label = labels[None, ..., batch, :]
            losses = task.pixel_losses(output, task.training_target(label))
            losses.where(task.valid(label), 0).mean().backward()
            optimiser.step()
            schedule.step()
        self._net.eval().requires_grad_(False)

    def outputs(self, features: Tensor) -> Tensor:
        """Map h×w×C features to 1×n_outputs×h×w outputs."""
        return self._net(features).permute(2, 0, 1)[None]

    def verdict(self, features: Tensor, labels: Tensor) -> tuple[float, str]:
        """Return how suspect a frame is, from a sample of its pixels, and the reason in words."""
        task, output = self.task, self.outputs(features[:, None])
        if not task.class_names:
            error = task.errors(task.predict(output), labels[None]).mean().item()
            return (
                error,
                f"on average {error:.0f}{task.error_scale[1]} from what the others suggest",
            )
        return _disputed(output[0, ..., 0].T, labels[:, 0].long(), self._taught, task.class_names)

    def disputed_points(self, features: Tensor, labels: Tensor) -> list[tuple[float, int]]:
        """Return for each of N points how suspect it is, and the class that it looks like."""
        logits = self.outputs(features[:, None])[0, ..., 0].T
        odds = _POINT_WORTH * _odds_against(logits, labels, self._taught)
        return list(zip(odds.tolist(), logits.argmax(1).tolist(), strict=True))


def _odds_against(logits: Tensor, labels: Tensor, taught: Tensor) -> Tensor:
    """Return how far each label is beyond doubt. A class that is not in `taught` is not judged."""
    odds = (logits.amax(1) - logits.gather(1, labels[:, None])[:, 0] - _SURE).clamp(min=0)
    return odds * torch.isin(labels, taught)


def _disputed(
    logits: Tensor, labels: Tensor, taught: Tensor, names: Sequence[str]
) -> tuple[float, str]:
    """Score and describe the disputed labels among a sample of a frame's pixels."""
    odds, predicted = _odds_against(logits, labels, taught), logits.argmax(1)
    pairs, members = (labels * len(names) + predicted).unique(return_inverse=True)
    weights = torch.zeros(len(pairs)).index_add(0, members, odds)
    reverse = pairs % len(names) * len(names) + pairs // len(names)
    weights += _BOTH_WAYS * (weights * ((reverse[:, None] == pairs).float() @ weights)).sqrt()
    findings = [
        f"{(members == i).float().mean():.0%} is labelled {names[pairs[i] // len(names)]} and "
        f"looks like {names[pairs[i] % len(names)]}"
        for i in weights.argsort(descending=True)[:2]
        if weights[i] > weights.max() / 4
    ]
    return weights.sum().item() / len(labels), "; ".join(findings)
