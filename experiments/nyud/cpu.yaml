# A ResNet-18 UNITENet from ImageNet weights, for two CPU cores. It validates once, at the end.
name: unite-nyud-cpu
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 4
  n_workers: 0
  config: experiments/configs/nyud_cpu.yaml
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 6}
min_validation_period: {epochs: 6}
min_checkpoint_period: {epochs: 1}
scheduling_unit: 50
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
