# The most accurate recipe for two CPU cores, on a frozen DINOv2-large with registers.
name: unite-nyud-dinov2-best
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  INPUT_SHORT_SIDE: 420
  TRAIN:
    OUTPUT_SIZE: [420, 560]
  MTL:
    BACKBONE_TYPE: DINOv2LReg
  LOSS:
    DICE: 1
  MODEL:
    ADAPTER_WIDTH: 256
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 8}
min_validation_period: {epochs: 8}
min_checkpoint_period: {epochs: 1}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
