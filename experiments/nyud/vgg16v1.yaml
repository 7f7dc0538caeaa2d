# UNITENet at full size, for a GPU. Each branch starts from its single-task run, so first train
# vgg16v1_seg.yaml and vgg16v1_normal.yaml into runs of those names under MTL.WEIGHT_DIR.
# To skip that, set MTL.WEIGHT_PER_TASK to imagenet.
name: unite-nyud-vgg16v1
entrypoint: model_def:UNITETrial
hyperparameters:
  global_batch_size: 8
  n_workers: 4
  config: experiments/configs/nyud_vgg16v1.yaml
  MTL:
    WEIGHT_DIR: runs
    WEIGHT_PER_TASK: [vgg16v1_seg, vgg16v1_normal]
searcher:
  name: single
  metric: overall
  smaller_is_better: false
  max_length: {epochs: 200}
min_validation_period: {epochs: 10}
min_checkpoint_period: {epochs: 2}
log_policies:
  - {name: Diverged, pattern: 'Training diverged\.', action: cancel_retries}
  - {name: Mistake, pattern: 'Mistake in the experiment:', action: cancel_retries}
