# Three tasks in a model that is small enough for real time. It validates once, at the end.
name: unite-nyud-realtime
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/realtime.yaml
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 8}
min_validation_period: {epochs: 8}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
