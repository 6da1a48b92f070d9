# GIoU: IoU plus the empty share of the enclosing box.
loss: v5
box_loss: giou
