# EIoU: DIoU plus the gaps in width and in height.
loss: v5
box_loss: eiou
