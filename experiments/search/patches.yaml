# Patch counts: the same at every stage, rising, and falling.
name: unite-search-patches
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  TRAIN:
    HOLDOUT: 0.15
  MODEL.N_PATCHES:
    type: categorical
    vals:
      - [2, 2, 2, 2, 2]
      - [4, 4, 4, 4, 4]
      - [8, 8, 8, 8, 8]
      - [16, 16, 16, 16, 16]
      - [2, 4, 6, 8, 10]
      - [10, 8, 6, 4, 2]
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
