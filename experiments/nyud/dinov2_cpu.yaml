# A UNITENet on a frozen DINOv2-base, for two CPU cores. It validates once, at the end.
name: unite-nyud-dinov2-cpu
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  MTL:
    BACKBONE_TYPE: DINOv2B
  INFERENCE:
    MIRROR: true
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
