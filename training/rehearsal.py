"""Try before training what would otherwise fail only at the first validation or checkpoint."""

import io
import pickle
from typing import Any

import torch

from unite.building import build
from unite.data.sampling.samples import collate, unpack
from unite.data.sources.bands import network_input
from unite.inference.predict.images import predict_image
from unite.modules import UNITENet
from unite.storage.plugin_record import check_probe, describe_plugins
from unite.tasks.sheet import draw_sheet
from unite.training.state import TrialState
from unite.utils.errors import UserError


@torch.no_grad()
def rehearse(state: TrialState, net: UNITENet) -> None:
    """Score an image, and save and reopen the model, if it has code from elsewhere."""
    cfg, record = state.cfg, describe_plugins(state.cfg, net)
    if not any(record.values()):
        return
    with torch.random.fork_rng([]):
        record["scores"] = _validate_briefly(state, net.eval())
        net.train()
        if record["plugins"]:  # timm's models keep all their state in tensors, and may be large
            saved = _saved_and_read(record | {"weights": net.state_dict()}, *record["plugins"])
            reopened = build.network(cfg)
            reopened.load_state_dict(saved["weights"])
            check_probe(saved, cfg, reopened, "This run's checkpoints would not open")


def _validate_briefly(state: TrialState, net: UNITENet) -> dict[str, Any]:
    """Score and draw the first validation image that has labels for each task."""
    predictor, samples = build.predictor(state.cfg, net).to(state.device), state.validation
    evaluator = build.evaluator(state.cfg, len(samples))
    for index in set(samples.labelled().argmax(0).tolist()):
        sample = samples.load(index)
        (stack,) = unpack(collate([sample | {"index": torch.tensor(index)}]), state.device)
        evaluator.update_from(predictor, stack)
        prediction = predict_image(predictor, state.tasks, network_input(sample), state.device)
        draw_sheet(state.tasks, [sample["image"]], [prediction], [sample])
    return evaluator.compute()._asdict()


def _saved_and_read(content: dict[str, Any], *plugins: str) -> dict[str, Any]:
    file = io.BytesIO()
    try:
        torch.save(content, file)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"This run's checkpoints would not open: the state or the scores of "
            f"{' or '.join(plugins)} hold more than tensors and Python's plain values. Convert "
            "the others, such as NumPy's."
        ) from None
