# Focal-EIoU: EIoU with each pair weighted by IoU^gamma.
loss: v5
box_loss: focal_eiou
focal_eiou_gamma: 0.5
