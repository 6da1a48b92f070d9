# YOLOv4 (arXiv 2004.10934): CSPDarknet53 with Mish, SPP and a path aggregation neck.
nc: 80  # the number of classes; training uses the dataset's count instead
depth_multiple: 1.0
width_multiple: 1.0
activation: nn.Mish()
head_activation: nn.LeakyReLU(0.1)
anchors:  # width, height in pixels
  - [12,16, 19,36, 40,28]  # stride 8
  - [36,75, 76,55, 72,146]  # stride 16
  - [142,110, 192,243, 459,401]  # stride 32

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [32, 3, 1]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, CSPStage, [64, 1.0]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 2, CSPStage, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 8, CSPStage, [256], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 8, CSPStage, [512], features16]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 4, CSPStage, [1024]]

head:
  - [-1, 1, Bottleneck, [1024, False]]
  - [-1, 1, SPP, [512, [5, 9, 13]]]
  - [-1, 1, Conv, [1024, 3, 1]]
  - [-1, 1, Conv, [512, 1, 1], lateral32]

  - [-1, 1, Conv, [256, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [features16, 1, Conv, [256, 1, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 2, Bottleneck, [512, False]]
  - [-1, 1, Conv, [256, 1, 1], lateral16]

  - [-1, 1, Conv, [128, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [features8, 1, Conv, [128, 1, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 2, Bottleneck, [256, False]]
  - [-1, 1, Conv, [128, 1, 1]]
  - [-1, 1, Conv, [256, 3, 1], out8]

  - [-2, 1, Conv, [256, 3, 2]]
  - [[-1, lateral16], 1, Concat, [1]]
  - [-1, 2, Bottleneck, [512, False]]
  - [-1, 1, Conv, [256, 1, 1]]
  - [-1, 1, Conv, [512, 3, 1], out16]

  - [-2, 1, Conv, [512, 3, 2]]
  - [[-1, lateral32], 1, Concat, [1]]
  - [-1, 2, Bottleneck, [1024, False]]
  - [-1, 1, Conv, [512, 1, 1]]
  - [-1, 1, Conv, [1024, 3, 1], out32]

  - [[out8, out16, out32], 1, Detect, [nc, anchors]]
