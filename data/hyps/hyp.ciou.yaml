# CIoU, which YOLOv5 uses: the DIoU loss plus a penalty for the difference in aspect ratio.
box_loss: ciou
