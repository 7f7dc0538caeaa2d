# Taskonomy at half size, for a GPU. Its subsets differ in size, so the length is in batches.
name: unite-taskonomy-r50v3p
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 32
  n_workers: 8
  DATASET_NAME: taskonomy
  INPUT_SHORT_SIDE: 257
  TRAIN:
    OUTPUT_SIZE: [257, 257]
    SCALE_RANGE: [1.0, 1.25]
  MTL:
    TASKS: [seg, normal, depth]
    BACKBONE_TYPE: R50V3P
    LOSS_FACTORS: [1, 5, 1]
  MODEL:
    OUTPUT_STRIDE: 16
    RESIDUAL: true
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {batches: 100000}
min_validation_period: {batches: 20000}
min_checkpoint_period: {batches: 2000}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
