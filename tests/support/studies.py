"""Tiny studies, and running their jobs without worker processes."""

from tests.support.commands import TINY_SETTINGS
from unite.studies import local
from unite.utils.errors import RunError, UserError
from unite.utils.processes import Ended
from unite.utils.yaml_files import to_yaml

PARTS = """
import torch
import torch.nn.functional as F

from unite.plugins import FusionLayer, Loss, Option, register


@register("gated")
class Gated(FusionLayer):
    options = (Option("START", 0.0, "The gate's first value"),)

    def __init__(self, channels, n_tasks, start):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.tensor(start))

    def forward(self, maps):
        return [x + self.gate * sum(maps) for x in maps]


@register("doubled")
class Doubled(Loss):
    def __call__(self, output, label):
        return 2 * F.cross_entropy(output, label, reduction="none")


@register("flat")
class Flat(Loss):
    options = (Option("POWER", 1.0, "The power of the difference"),)

    def __call__(self, output, label):
        return (output - label).abs().mean(1) ** self.power
"""


def write_study(folder, rows, **top):
    """A study of const.yaml with one seed, whose epochs are one step."""
    tiny = TINY_SETTINGS | {"ROOMS.N_TRAIN": 4, "ROOMS.N_VAL": 2}
    content = {"experiment": "const.yaml", "seeds": 1, **tiny, **top, "rows": rows}
    (folder / "study.yaml").write_text(to_yaml(content))
    return folder / "study.yaml"


def in_this_process(monkeypatch):
    """Have studies train in this process. Returns the list that gets each started run's name."""
    started = []

    def run_all(next_job, _):
        while job := next_job():
            started.append(job.work.args[2].path.name)
            try:
                ended = Ended(result=job.work())
            except (UserError, RunError) as error:
                ended = Ended(error=error)
            job.on_end(ended)

    monkeypatch.setattr(local, "run_in_workers", run_all)
    return started
