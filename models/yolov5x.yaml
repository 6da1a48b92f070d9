nc: 80  # the number of classes; training uses the dataset's count instead
depth_multiple: 1.33
width_multiple: 1.25
anchors:  # width, height in pixels
  - [10,13, 16,30, 33,23]  # stride 8
  - [30,61, 62,45, 59,119]  # stride 16
  - [116,90, 156,198, 373,326]  # stride 32

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C3, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C3, [256], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 9, C3, [512], features16]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, C3, [1024]]
  - [-1, 1, SPPF, [1024, 5]]

head:
  - [-1, 1, Conv, [512, 1, 1], lateral32]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features16], 1, Concat, [1]]
  - [-1, 3, C3, [512, False]]

  - [-1, 1, Conv, [256, 1, 1], lateral16]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features8], 1, Concat, [1]]
  - [-1, 3, C3, [256, False], out8]

  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, lateral16], 1, Concat, [1]]
  - [-1, 3, C3, [512, False], out16]

  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, lateral32], 1, Concat, [1]]
  - [-1, 3, C3, [1024, False], out32]

  - [[out8, out16, out32], 1, Detect, [nc, anchors]]
