# YOLO11 with a level at stride 4, for small objects. Give it as yolo11n-p2.yaml to yolo11x-p2.yaml.
nc: 80  # the number of classes; training uses the dataset's count instead
scales:  # [depth, width, max_channels]; the letter in the name that you give picks one
  n: [0.5, 0.25, 1024]
  s: [0.5, 0.5, 1024]
  m: [0.5, 1.0, 512]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.5, 512]

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 2, C3k2, [256, False, 0.25], features4]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 2, C3k2, [512, False, 0.25], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 2, C3k2, [512, True], features16]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 2, C3k2, [1024, True]]
  - [-1, 1, SPPF, [1024, 5]]
  - [-1, 2, C2PSA, [1024], features32]

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features16], 1, Concat, [1]]
  - [-1, 2, C3k2, [512, False], lateral16]

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features8], 1, Concat, [1]]
  - [-1, 2, C3k2, [256, False], lateral8]

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features4], 1, Concat, [1]]
  - [-1, 2, C3k2, [128, False], out4]

  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, lateral8], 1, Concat, [1]]
  - [-1, 2, C3k2, [256, False], out8]

  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, lateral16], 1, Concat, [1]]
  - [-1, 2, C3k2, [512, False], out16]

  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, features32], 1, Concat, [1]]
  - [-1, 2, C3k2, [1024, True], out32]

  - [[out4, out8, out16, out32], 1, Detect, [nc]]
