# EIoU: the DIoU loss plus penalties for the differences in width and in height.
box_loss: eiou
