# YOLOv3 with spatial pyramid pooling.
nc: 80  # the number of classes; training uses the dataset's count instead
depth_multiple: 1.0
width_multiple: 1.0
activation: nn.SiLU()  # darknet uses nn.LeakyReLU(0.1)
anchors:  # width, height in pixels
  - [10,13, 16,30, 33,23]  # stride 8
  - [30,61, 62,45, 59,119]  # stride 16
  - [116,90, 156,198, 373,326]  # stride 32

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [32, 3, 1]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Bottleneck, [64]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 2, Bottleneck, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 8, Bottleneck, [256], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 8, Bottleneck, [512], features16]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 4, Bottleneck, [1024]]

head:
  - [-1, 1, Bottleneck, [1024, False]]
  - [-1, 1, SPP, [512, [5, 9, 13]]]
  - [-1, 1, Conv, [1024, 3, 1]]
  - [-1, 1, Conv, [512, 1, 1]]
  - [-1, 1, Conv, [1024, 3, 1], out32]

  - [-2, 1, Conv, [256, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features16], 1, Concat, [1]]
  - [-1, 1, Bottleneck, [512, False]]
  - [-1, 1, Bottleneck, [512, False]]
  - [-1, 1, Conv, [256, 1, 1]]
  - [-1, 1, Conv, [512, 3, 1], out16]

  - [-2, 1, Conv, [128, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features8], 1, Concat, [1]]
  - [-1, 1, Bottleneck, [256, False]]
  - [-1, 2, Bottleneck, [256, False], out8]

  - [[out8, out16, out32], 1, Detect, [nc, anchors]]
