# dinov2_cpu.yaml's quick version, on DINOv2-small.
name: unite-nyud-dinov2-quick
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 6}
min_validation_period: {epochs: 6}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
