# Your own large images with small objects, in tiles at their own resolution. See docs/data.md.
name: unite-folder-tiles
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/dinov2.yaml
  DATASET_NAME: folder
  INPUT_SHORT_SIDE: 0
  TRAIN:
    TILES: true
    OUTPUT_SIZE: [392, 392]
    VIEWS: 2
  INFERENCE:
    WINDOW: [392, 392]
  LOSS:
    STRIDE: 2
  MTL:
    TASKS: auto
    BACKBONE_TYPE: DINOv2S
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 20}
min_validation_period: {epochs: 5}
min_checkpoint_period: {epochs: 1}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
