# Your own data, with the model and rates of nyud/cpu.yaml. See docs/own-data.md.
name: unite-folder-cpu
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 4
  n_workers: 0
  config: experiments/configs/nyud_cpu.yaml
  DATASET_NAME: folder
  TRAIN:
    OUTPUT_SIZE: [-1, -1]
  MTL:
    TASKS: auto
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
