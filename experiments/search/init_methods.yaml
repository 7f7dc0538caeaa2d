# How the fusion layers' mixing matrices start.
name: unite-search-init-methods
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  TRAIN:
    HOLDOUT: 0.15
  MODEL.INIT_METHOD: {type: categorical, vals: [constant, xavier, kaiming]}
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
