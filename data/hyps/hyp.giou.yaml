# GIoU: 1 - IoU, plus the share of the enclosing box that neither box covers.
box_loss: giou
