# With and without the shortcut.
name: unite-search-shortcut
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  TRAIN:
    HOLDOUT: 0.15
  MODEL.SHORTCUT: {type: categorical, vals: [true, false]}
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
