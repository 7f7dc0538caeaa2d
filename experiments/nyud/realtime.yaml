# Three tasks in a model that is small enough for real time. It validates once, at the end.
# Its images are smaller than in the file that it names, so more blocks train, and for longer.
name: unite-nyud-realtime
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 4
  n_workers: 0
  config: experiments/configs/realtime.yaml
  INPUT_SHORT_SIDE: 196
  LOSS:
    DICE: 1
  MODEL:
    FROZEN_STAGES: 2
  BASE_FACTOR: 0.007
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 10}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
