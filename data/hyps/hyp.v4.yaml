# YOLOv4: the v3 loss with an IoU-family box term, scaled by 2 - w*h.
loss: v4
box_loss: ciou
lambda_noobj: 1.0
ignore_iou: 0.5
