# One slot and the built-in rooms: no data set, weights or network needed.
name: unite-rooms
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 4
  n_workers: 0
  config: experiments/configs/rooms.yaml
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 3}
min_validation_period: {epochs: 1}
min_checkpoint_period: {epochs: 1}
scheduling_unit: 20
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
