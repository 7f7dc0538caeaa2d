# The UNITE paper's comparison on NYUv2 with ResNet-50, for GPUs. Each run takes 200 epochs.
# For the paper's angles, add --set NORMAL_PROTOCOL=nddr --set 'MTL.LOSS_FACTORS=[1, 20]'.
experiment: experiments/nyud/r50v3p.yaml
seeds: 3
against: single
MTL.WEIGHT_PER_TASK: imagenet
rows:
  single: {alone: true}
  # The rows below have trained twice as long as `single`. This one shows what that alone gains.
  single-longer: {alone: true, start_from: single}
  # One trunk cannot start from two single tasks, so it goes on from a first run of its own.
  shared-first: {MODEL.FUSION: shared, shown: false}
  shared: {MODEL.FUSION: shared, start_from: shared-first}
  cross-stitch: {MODEL.FUSION: cross-stitch, MODEL.SHORTCUT: false, start_from: single}
  nddr: {MODEL.FUSION: nddr, start_from: single}
  unite: {MODEL.FUSION: unite, start_from: single}
