# Three tasks in a model that is small enough for real time. It validates once, at the end.
name: unite-nyud-realtime
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 4
  n_workers: 0
  config: experiments/configs/realtime.yaml
  # docs/results.md says how these were chosen.
  INPUT_SHORT_SIDE: 220  # a 4:3 photo then has 16×21 patches, and at 224 a column more
  MTL:
    BACKBONE_TYPE: DINOv2SMerged
  MODEL:
    FROZEN_STAGES: 2
  LOSS:
    DICE: 1
  BASE_FACTOR: 0.005
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 6}
min_validation_period: {epochs: 6}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
