# The published settings, but for the normal loss's factor: the published 20 suits the nddr
# protocol, whose loss is several times smaller.
DATASET_NAME: nyud
MTL:
  BACKBONE_TYPE: VGG16V1
  LOSS_FACTORS: [1, 5]
LOSS:
  GAPS: 0
