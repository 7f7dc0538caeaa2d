# A frozen DINOv2 with cached features, and each task's adapters. The settings were chosen in short
# runs on a hold-out of NYUv2.
DATASET_NAME: nyud
INPUT_SHORT_SIDE: 336
TRAIN:
  OUTPUT_SIZE: [336, 448]
  RANDOM_SCALE: false
  VIEWS: 1  # a mirrored view doubles the trunk's work, for no clear gain
CACHE:
  ENABLED: true
MTL:
  BACKBONE_TYPE: DINOv2S
  LOSS_FACTORS: [1, 2]
LOSS:
  CLASS_BALANCE: 0.5  # it raises the mIoU
  NORMAL: chord  # it lowers the mean angle
  STRIDE: 4
MODEL:
  FROZEN_STAGES: -1
  N_ADAPTERS: 3
  RESIDUAL: true
  SHORTCUT: false
SPEED:
  CPU: auto
  MEMORY_FORMAT: channels_last  # as the trunk's tokens lie
OPTIMIZER: AdamW
BASE_LR: 3e-3
ADAPTER_FACTOR: 1
UNITES_FACTOR: 1
CLASSIFIER_FACTOR: 1
WEIGHT_DECAY: 0.05
