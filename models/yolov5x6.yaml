# YOLOv5 with a fourth level at stride 64, for large images and large objects.
nc: 80  # the number of classes; training uses the dataset's count instead
depth_multiple: 1.33
width_multiple: 1.25
anchors:  # width, height in pixels
  - [19,27, 44,40, 38,94]  # stride 8
  - [96,68, 86,152, 180,137]  # stride 16
  - [140,301, 303,264, 238,542]  # stride 32
  - [436,615, 739,380, 925,792]  # stride 64

# [from, number, module, args], then a name if a later layer refers to this one
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C3, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C3, [256], features8]
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 9, C3, [512], features16]
  - [-1, 1, Conv, [768, 3, 2]]
  - [-1, 3, C3, [768], features32]
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, C3, [1024]]
  - [-1, 1, SPPF, [1024, 5]]

head:
  - [-1, 1, Conv, [768, 1, 1], lateral64]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, features32], 1, Concat, [1]]
  - [-1, 3, C3, [768, False]]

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
  - [-1, 3, C3, [768, False], out32]

  - [-1, 1, Conv, [768, 3, 2]]
  - [[-1, lateral64], 1, Concat, [1]]
  - [-1, 3, C3, [1024, False], out64]

  - [[out8, out16, out32, out64], 1, Detect, [nc, anchors]]
