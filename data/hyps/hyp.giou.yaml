# GIoU: 1 - IoU, plus the share of the enclosing box that neither box covers.
loss: v5
box_loss: giou
