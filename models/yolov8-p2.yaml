# YOLOv8 with a level at stride 4, for small objects. Give it as yolov8n-p2.yaml to yolov8x-p2.yaml.
nc: 80  # the number of classes; training uses the dataset's count instead
scales:  # [depth, width, max_channels]; the letter in the name that you give picks one
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 768]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.25, 512]

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C2f, [128, True], features4]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C2f, [256, True], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 6, C2f, [512, True], features16]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, C2f, [1024, True]]
  - [-1, 1, SPPF, [1024, 5], features32]

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features16], 1, Concat, [1]]
  - [-1, 3, C2f, [512], lateral16]

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features8], 1, Concat, [1]]
  - [-1, 3, C2f, [256], lateral8]

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features4], 1, Concat, [1]]
  - [-1, 3, C2f, [128], out4]

  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, lateral8], 1, Concat, [1]]
  - [-1, 3, C2f, [256], out8]

  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, lateral16], 1, Concat, [1]]
  - [-1, 3, C2f, [512], out16]

  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, features32], 1, Concat, [1]]
  - [-1, 3, C2f, [1024], out32]

  - [[out4, out8, out16, out32], 1, Detect, [nc]]
