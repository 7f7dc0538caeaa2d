"""Small searches on rooms."""

import json

from tests.support.commands import TINY_SETTINGS

ASHA = {"name": "adaptive_asha", "max_trials": 4, "max_time": 4, "time_metric": "epochs"}


def write_search(folder, spaces, searcher):
    own = {"global_batch_size": 2, "config": "experiments/configs/rooms.yaml"}
    usual = {"metric": "overall", "smaller_is_better": False, "max_length": {"epochs": 4}}
    config = {
        "name": "<b>a search</b>",
        "entrypoint": "model_def:UNITETrial",
        "hyperparameters": own | TINY_SETTINGS | spaces,
        "searcher": usual | searcher,
        "min_validation_period": {"epochs": 1},
    }
    (folder / "search.yaml").write_text(json.dumps(config))
    return folder / "search.yaml"
