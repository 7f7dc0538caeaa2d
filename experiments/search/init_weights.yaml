# How much of a task's own map a fusion layer lets through at first.
name: unite-search-init-weights
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  TRAIN:
    HOLDOUT: 0.15
  MODEL.INIT_WEIGHTS:
    type: categorical
    vals: [[1.0, 0.0], [0.9, 0.1], [0.7, 0.3], [0.5, 0.5], [0.3, 0.7], [0.1, 0.9], [0.0, 1.0]]
searcher:
  name: grid
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 64}
min_validation_period: {epochs: 8}
reproducibility:
  experiment_seed: 0
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
