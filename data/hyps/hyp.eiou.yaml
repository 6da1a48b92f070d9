# EIoU: the DIoU loss plus penalties for the differences in width and in height.
loss: v5
box_loss: eiou
