# dinov2_cpu.yaml's quick version, on DINOv2-small.
name: unite-nyud-dinov2-quick
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  # The winner of experiments/search/dinov2.yaml, rounded.
  BASE_LR: 0.0067
  WEIGHT_DECAY: 0.01
  LOSS:
    CLASS_BALANCE: 0.125
    DICE: 0.5
  MTL:
    LOSS_FACTORS: [1, 1.74]
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 6}
min_validation_period: {epochs: 6}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
