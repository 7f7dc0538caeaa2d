# These settings were chosen in short runs on a hold-out.
DATASET_NAME: nyud
INPUT_SHORT_SIDE: 145
TRAIN:
  # Nearly the whole image. At 16k + 1 pixels, the trunk need not resize it.
  OUTPUT_SIZE: [145, 193]
  SCALE_RANGE: [1.0, 1.1]
MTL:
  BACKBONE_TYPE: R18V3
  LOSS_FACTORS: [1, 5]
MODEL:
  OUTPUT_STRIDE: 16
  RESIDUAL: true
SPEED:
  CPU: auto
OPTIMIZER: AdamW
BASE_LR: 1e-3
UNITES_FACTOR: 1
CLASSIFIER_FACTOR: 1
WEIGHT_DECAY: 0.01
