# The ways to balance two tasks that share their adapters, on a frozen DINOv2-small. It is small
# enough for a CPU, and is scored on a part of the training set.
experiment: experiments/nyud/dinov2_compare.yaml
seeds: 3
against: fixed
INPUT_SHORT_SIDE: 224
TRAIN.OUTPUT_SIZE: [224, 294]
MODEL.FUSION: shared
rows:
  fixed: {TRAIN.COSINES_EVERY: 5}
  single: {alone: true}
  pcgrad: {MTL.WEIGHTING: pcgrad}
  mgda: {MTL.WEIGHTING: mgda}
  cagrad: {MTL.WEIGHTING: cagrad}
  upgrad: {MTL.WEIGHTING: upgrad}
  nash-mtl: {MTL.WEIGHTING: nash-mtl}
