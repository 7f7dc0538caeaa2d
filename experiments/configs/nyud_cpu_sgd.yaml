# docs/results.md says how these were chosen.
DATASET_NAME: nyud
INPUT_SHORT_SIDE: 113
TRAIN:
  OUTPUT_SIZE: [113, 145]
  SCALE_RANGE: [1.0, 1.2]
MTL:
  BACKBONE_TYPE: R18V3
  WEIGHT_PER_TASK: hf:timm/resnet18.tv_in1k  # SGD does far worse from the default, a1_in1k
  LOSS_FACTORS: [1, 10]
LOSS:
  CLASS_BALANCE: 0.5
  NORMAL: chord
  STRIDE: 2
MODEL:
  OUTPUT_STRIDE: 16
  RESIDUAL: true
  SHORTCUT: false
SPEED:
  CPU: auto
BASE_LR: 0.025
UNITES_FACTOR: 4
CLASSIFIER_FACTOR: 1
