# The published settings, but for the normal loss's factor: the published 20 suits the nddr
# protocol, whose loss is several times smaller.
DATASET_NAME: nyud
MTL:
  BACKBONE_TYPE: R50V3P
  LOSS_FACTORS: [1, 5]
LOSS:
  GAPS: 0
