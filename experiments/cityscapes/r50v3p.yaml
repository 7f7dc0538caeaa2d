# Cityscapes at half size, for a GPU. Depth errors are tens of metres, hence that loss's small factor.
name: unite-cityscapes-r50v3p
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  DATASET_NAME: cityscapes
  INPUT_SHORT_SIDE: 512
  TRAIN:
    OUTPUT_SIZE: [385, 385]
  MTL:
    TASKS: [seg, depth]
    BACKBONE_TYPE: R50V3P
    LOSS_FACTORS: [1, 0.05]
  MODEL:
    RESIDUAL: true
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 100}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
