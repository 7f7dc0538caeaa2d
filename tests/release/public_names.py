"""Describes the names that the manual makes public, in a release's code or in today's."""

import inspect
import re

import torch

import unite.model_def
import unite.modules
import unite.plugins

MODULES = ["UNITELayer", "NDDRLayer", "CrossStitch", "build_branch", "Branch", "UNITENet"]
PLUGINS = ["register", "check_part", "Option", "Trunk", "Head", "FusionLayer", "Loss", "Task"]


def describe_public_names(release):
    """Return each one's public parameters, and what the example in `release`'s manual computes."""
    example = re.findall(r"```python\n(.*?)```", (release / "docs/python.md").read_text(), re.S)[1]
    torch.manual_seed(0)
    exec(example, names := {})
    found = {
        "outputs": names["outputs"]["seg"].flatten()[::997].tolist(),
        "backbones": list(unite.modules.BACKBONES),
    }
    public = [unite.model_def.UNITETrial, unite.Model.predict]
    public += [getattr(unite.modules, name) for name in (*MODULES, "Predictor")]
    public += [getattr(unite.plugins, name) for name in (*PLUGINS, "Transform", "Callback")]
    for call in filter(None, [*public, *(vars(name).get("forward") for name in public)]):
        parameters = inspect.signature(call).parameters.values()
        found[call.__qualname__] = [
            [p.name, p.kind.name, repr(p.default)] for p in parameters if not p.name.startswith("_")
        ]
    return found
