# PASCAL-Context with all five tasks of its benchmark, for a GPU.
name: unite-pascal-context-five-tasks
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  DATASET_NAME: pascal_context
  TRAIN:
    OUTPUT_SIZE: [513, 513]
  MTL:
    BACKBONE_TYPE: R50V3P
    TASKS: [seg, parts, saliency, normal, edge]
    LOSS_FACTORS: [1, 2, 1, 5, 2]
  TASKS:
    parts: {KIND: seg}
    saliency: {KIND: seg}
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
