# DIoU: IoU plus the distance between the centres.
loss: v5
box_loss: diou
