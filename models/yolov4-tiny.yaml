# YOLOv4-tiny: three small cross-stage blocks, with two levels.
nc: 80  # the number of classes; training uses the dataset's count instead
depth_multiple: 1.0
width_multiple: 1.0
activation: nn.LeakyReLU(0.1)
anchors:  # width, height in pixels
  - [10,14, 23,27, 37,58]  # stride 16
  - [81,82, 135,169, 344,319]  # stride 32

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [64, 3, 2]]

  - [-1, 1, Conv, [64, 3, 1], stage4]
  - [-1, 1, Chunk, [2, 1]]
  - [-1, 1, Conv, [32, 3, 1]]
  - [-1, 1, Conv, [32, 3, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 1, Conv, [64, 1, 1]]
  - [[stage4, -1], 1, Concat, [1]]
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]

  - [-1, 1, Conv, [128, 3, 1], stage8]
  - [-1, 1, Chunk, [2, 1]]
  - [-1, 1, Conv, [64, 3, 1]]
  - [-1, 1, Conv, [64, 3, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 1, Conv, [128, 1, 1]]
  - [[stage8, -1], 1, Concat, [1]]
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]

  - [-1, 1, Conv, [256, 3, 1], stage16]
  - [-1, 1, Chunk, [2, 1]]
  - [-1, 1, Conv, [128, 3, 1]]
  - [-1, 1, Conv, [128, 3, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 1, Conv, [256, 1, 1], features16]
  - [[stage16, -1], 1, Concat, [1]]
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]

  - [-1, 1, Conv, [512, 3, 1]]

head:
  - [-1, 1, Conv, [256, 1, 1]]
  - [-1, 1, Conv, [512, 3, 1], out32]

  - [-2, 1, Conv, [128, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features16], 1, Concat, [1]]
  - [-1, 1, Conv, [256, 3, 1], out16]

  - [[out16, out32], 1, Detect, [nc, anchors]]
