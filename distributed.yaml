# const.yaml on two slots. The global batch is split between them, and so is validation.
name: unite-rooms-distributed
entrypoint: model_def:UNITETrial
resources:
  slots_per_trial: 2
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
