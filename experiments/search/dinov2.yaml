# The adapters of a frozen DINOv2-small, from wide ranges. It is short enough for two CPU cores.
name: unite-search-dinov2
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  TRAIN:
    HOLDOUT: 0.15
  BASE_LR: {type: log, base: 10, minval: -4.5, maxval: -1}
  WEIGHT_DECAY: {type: log, base: 10, minval: -4, maxval: 0}
  LOSS.CLASS_BALANCE: {type: double, minval: 0, maxval: 1}
  LOSS.DICE: {type: categorical, vals: [0, 0.5, 2]}
  TASKS.normal.LOSS_FACTOR: {type: log, base: 10, minval: -1, maxval: 1.3}
  MODEL.ADAPTER_WIDTH: {type: categorical, vals: [64, 128, 192]}
searcher:
  name: adaptive_asha
  max_trials: 24
  time_metric: epochs
  max_time: 6
  divisor: 3
  bracket_rungs: [3]
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 6}
min_validation_period: {epochs: 1}
reproducibility:
  experiment_seed: 0
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
