# These settings were chosen in short runs on a hold-out.
DATASET_NAME: nyud
INPUT_SHORT_SIDE: 113
TRAIN:
  OUTPUT_SIZE: [113, 145]
  SCALE_RANGE: [1.0, 1.2]
MTL:
  BACKBONE_TYPE: R18V3
  LOSS_FACTORS: [1, 10]
LOSS:
  CLASS_BALANCE: 0.5
  NORMAL: chord
  STRIDE: 2
MODEL:
  OUTPUT_STRIDE: 16
  RESIDUAL: true  # or the fusion layers' ReLU and norm spoil the trained features at first
  SHORTCUT: false
SPEED:
  CPU: auto
BASE_LR: 0.025
UNITES_FACTOR: 4
CLASSIFIER_FACTOR: 1
