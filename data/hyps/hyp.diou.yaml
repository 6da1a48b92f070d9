# DIoU: 1 - IoU, plus a penalty for the distance between the centres.
loss: v5
box_loss: diou
