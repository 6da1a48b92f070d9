# IoU: 1 - IoU.
loss: v5
box_loss: iou
