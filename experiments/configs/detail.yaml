# The detail head on a frozen DINOv2, which trains on crops of cached features. `unite train DATA`
# starts from this for masks, and docs/plan.md says what it then chooses.
DATASET_NAME: folder
TRAIN:
  RANDOM_SCALE: false
  MATCH_AREAS: true
CACHE:
  ENABLED: true
MTL:
  TASKS: auto
  BACKBONE_TYPE: DINOv2S
LOSS:
  DICE: 1
MODEL:
  HEAD: detail
  FROZEN_STAGES: -1
  N_ADAPTERS: 3
  RESIDUAL: true
  SHORTCUT: false
SPEED:
  CPU: auto
  MEMORY_FORMAT: channels_last
OPTIMIZER: AdamW
BASE_LR: 0.006
ADAPTER_FACTOR: 1
UNITES_FACTOR: 1
CLASSIFIER_FACTOR: 1
WEIGHT_DECAY: 0.01
