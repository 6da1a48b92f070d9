# IoU: 1 - IoU.
box_loss: iou
