# CIoU, which YOLOv5 uses: the DIoU loss plus a penalty for the difference in aspect ratio.
loss: v5
box_loss: ciou
