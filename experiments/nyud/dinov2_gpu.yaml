# Low-rank updates to one DINOv2-large for both tasks, on fresh views. It is for a GPU, and untuned.
name: unite-nyud-dinov2-gpu
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/dinov2.yaml
  INPUT_SHORT_SIDE: 476
  TRAIN:
    OUTPUT_SIZE: [448, 560]
    RANDOM_SCALE: true
    SCALE_RANGE: [0.8, 1.5]
    RANDOM_JITTER: true
    VIEWS: 0
  CACHE:
    ENABLED: false
  MTL:
    BACKBONE_TYPE: DINOv2LReg
  LOSS:
    DICE: 1
    STRIDE: 2
  MODEL:
    SHARED_STAGES: -1
    FROZEN_STAGES: 1
    LORA_RANK: 16
    ADAPTER_WIDTH: 256
  INFERENCE:
    MIRROR: true
  BASE_LR: 1e-3
  BASE_FACTOR: 0.3
  DECAY_NORMS_AND_BIASES: false
  MAX_GRAD_NORM: 1
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 60}
min_validation_period: {epochs: 5}
min_checkpoint_period: {epochs: 5}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
