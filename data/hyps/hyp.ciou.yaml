# CIoU, YOLOv5's own: DIoU plus the gap in aspect ratio.
loss: v5
box_loss: ciou
