"""The keys of an experiment file, as a master of Determined 0.38.1 knows them.

A local run has no master, so nothing else would notice a mistyped key.
"""

from collections.abc import Mapping
from typing import Any

from unite.settings.schema import SCHEMA
from unite.utils.errors import UserError, unknown

_TOP = """bind_mounts checkpoint_policy checkpoint_storage data data_layer debug description
entrypoint environment hyperparameters integrations internal labels log_policies max_restarts
min_checkpoint_period min_validation_period name optimizations pbs perform_initial_validation
preemption_timeout profiling project records_per_epoch reproducibility resources retention_policy
scheduling_unit searcher security slurm tensorboard_storage workspace"""

# Only the sections that a local run reads.
KEYS = {
    "": _TOP,
    "searcher": """bracket_rungs budget divisor max_concurrent_trials max_length max_rungs max_time
        max_trials metric mode name num_rungs smaller_is_better source_checkpoint_uuid
        source_trial_id stop_once time_metric train_stragglers unit""",
    "optimizations": """aggregation_frequency auto_tune_tensor_fusion average_aggregated_gradients
        average_training_metrics grad_updates_size_file gradient_compression mixed_precision
        tensor_fusion_cycle_time tensor_fusion_threshold""",
    "reproducibility": "experiment_seed",
    "checkpoint_storage": """access_key account_url bucket checkpoint_path connection_string
        container container_path credential endpoint_url host_path prefix propagation
        save_experiment_best save_trial_best save_trial_latest secret_key storage_path
        tensorboard_path type user""",
}


_OF_ALL = "max_length metric name smaller_is_better source_checkpoint_uuid source_trial_id"
_OF_HALVING = "divisor max_concurrent_trials max_time max_trials stop_once time_metric"
SEARCHER_KEYS = {
    "grid": f"{_OF_ALL} max_concurrent_trials",
    "random": f"{_OF_ALL} max_concurrent_trials max_trials",
    "adaptive_asha": f"{_OF_ALL} {_OF_HALVING} bracket_rungs max_rungs mode",
    "async_halving": f"{_OF_ALL} {_OF_HALVING} num_rungs",
}


def check_searcher_keys(searcher: Mapping[str, Any], source: str) -> None:
    """Refuse a key that belongs to another kind of searcher, as a master does."""
    for key in searcher:
        if key not in SEARCHER_KEYS[searcher["name"]].split():
            raise UserError(f"{source}: the searcher {searcher['name']} takes no {key}. Remove it.")


def check_keys(config: Mapping[str, Any], source: str) -> None:
    """Refuse an experiment's unknown keys, and settings that are outside its hyperparameters."""
    for section, known in KEYS.items():
        entries = config.get(section) if section else config
        if not isinstance(entries, Mapping):
            continue
        for key in entries:
            if key in {setting.partition(".")[0] for setting in (*SCHEMA, "TASKS", "OPTIONS")}:
                raise UserError(f"{source}: {key} is a setting. Put it under hyperparameters.")
            if key not in known.split():
                what = f"the key of {section}" if section else "the key"
                raise UserError(f"{source}: {unknown(what, key, known.split())}")
