# PASCAL-Context, for a GPU.
name: unite-pascal-context-r50v3p
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  DATASET_NAME: pascal_context
  TRAIN:
    OUTPUT_SIZE: [513, 513]
  MTL:
    BACKBONE_TYPE: R50V3P
    LOSS_FACTORS: [1, 5]
  MODEL:
    OUTPUT_STRIDE: 16
    RESIDUAL: true
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 60}
min_validation_period: {epochs: 5}
min_checkpoint_period: {epochs: 1}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
