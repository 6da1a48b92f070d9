# YOLOv3: BCE on xy and MSE on wh, both scaled by 2 - w*h.
loss: v3
xy_loss: bce  # the paper uses mse
lambda_noobj: 1.0
ignore_iou: 0.5
