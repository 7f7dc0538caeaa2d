# Rates and the fusion layer, drawn at random.
name: unite-search-random
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  TRAIN:
    HOLDOUT: 0.15
  BASE_LR: {type: log, base: 10, minval: -3.5, maxval: -1.5}
  UNITES_FACTOR: {type: log, base: 10, minval: 0, maxval: 2}
  WEIGHT_DECAY: {type: log, base: 10, minval: -5, maxval: -3}
  MODEL.SIMILARITY: {type: categorical, vals: [additive, scaled-dot, bilinear]}
  MODEL.RESIDUAL: {type: categorical, vals: [true, false]}
searcher:
  name: random
  max_trials: 16
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 64}
min_validation_period: {epochs: 8}
reproducibility:
  experiment_seed: 0
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
