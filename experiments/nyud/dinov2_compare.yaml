# For `unite compare`: a short run on DINOv2-small, scored on a part of the training set.
name: unite-nyud-dinov2-compare
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  TRAIN:
    HOLDOUT: 0.2
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 3}
min_validation_period: {epochs: 3}
min_checkpoint_period: {epochs: 3}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
