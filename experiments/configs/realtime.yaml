# A small model for `unite export --int8`: DINOv2-small at 224 pixels, whose last stage is
# fine-tuned, since that scored better on NYUv2 than a frozen trunk.
DATASET_NAME: nyud
INPUT_SHORT_SIDE: 224
TRAIN:
  OUTPUT_SIZE: [-1, -1]
  RANDOM_SCALE: false
  VIEWS: 2
CACHE:
  ENABLED: true
MTL:
  TASKS: [seg, normal, depth]
  BACKBONE_TYPE: DINOv2S
  LOSS_FACTORS: [1, 2, 0.5]
LOSS:
  CLASS_BALANCE: 0.5
  NORMAL: chord
  STRIDE: 3
MODEL:
  SHARED_STAGES: -1
  FROZEN_STAGES: 3
  N_ADAPTERS: 3
  FUSION: cross-stitch  # it scores as unite does, with fewer operations
  RESIDUAL: true
  SHORTCUT: false
SPEED:
  CPU: auto
  MEMORY_FORMAT: channels_last  # as the trunk's tokens lie
OPTIMIZER: AdamW
BASE_LR: 3e-3
BASE_FACTOR: 0.02
ADAPTER_FACTOR: 1
UNITES_FACTOR: 1
CLASSIFIER_FACTOR: 1
WEIGHT_DECAY: 0.05
DECAY_NORMS_AND_BIASES: false
