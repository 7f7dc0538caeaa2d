# Your own data, in a model that is small enough for real time. See docs/deploying.md.
name: unite-folder-realtime
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 0
  config: experiments/configs/realtime.yaml
  DATASET_NAME: folder
  MTL:
    TASKS: auto
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {batches: 1000}
min_validation_period: {batches: 500}
min_checkpoint_period: {batches: 100}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
