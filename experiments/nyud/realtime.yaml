# Three tasks on a frozen DINOv2-small, for `unite export --int8`. See docs/deploying.md.
name: unite-nyud-realtime
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  INPUT_SHORT_SIDE: 210
  TRAIN:
    OUTPUT_SIZE: [210, 280]
    VIEWS: 2
  MTL:
    TASKS: [seg, normal, depth]
searcher:
  name: single
  metric: mIoU
  smaller_is_better: false
  max_length: {epochs: 10}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
