# Around experiments/folder/dinov2.yaml, for your own data. See docs/own-data.md.
name: unite-search-folder
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  DATASET_NAME: folder
  TRAIN:
    OUTPUT_SIZE: [-1, -1]
    VIEWS: 2
  MTL:
    TASKS: auto
    BACKBONE_TYPE: DINOv2B
  BASE_LR: {type: log, base: 10, minval: -3, maxval: -1.7}
  WEIGHT_DECAY: {type: log, base: 10, minval: -3, maxval: 0}
  LOSS.CLASS_BALANCE: {type: double, minval: 0, maxval: 1}
  LOSS.DICE: {type: categorical, vals: [0, 0.5, 2]}
  MODEL.ADAPTER_WIDTH: {type: categorical, vals: [64, 128, 256]}
searcher:
  name: adaptive_asha
  max_trials: 16
  time_metric: epochs
  max_time: 20
  divisor: 4
  bracket_rungs: [2]
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 20}
min_validation_period: {epochs: 5}
reproducibility:
  experiment_seed: 0
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
