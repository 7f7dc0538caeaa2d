# The normal branch alone, from ImageNet weights. vgg16v1.yaml starts from this run.
name: unite-nyud-vgg16v1-normal
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  MTL:
    TASKS: [normal]
searcher:
  name: single
  metric: mean
  smaller_is_better: true
  max_length: {epochs: 200}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
