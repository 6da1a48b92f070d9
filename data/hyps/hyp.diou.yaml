# DIoU: 1 - IoU, plus a penalty for the distance between the centres.
box_loss: diou
