# The seg branch alone, from ImageNet weights. r50v3p.yaml starts from this run.
name: unite-nyud-r50v3p-seg
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_r50v3p.yaml
  MTL:
    TASKS: [seg]
searcher:
  name: single
  metric: mIoU
  smaller_is_better: false
  max_length: {epochs: 200}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
