# Focal-EIoU: EIoU with each pair weighted by IoU^gamma.
box_loss: focal_eiou
focal_eiou_gamma: 0.5
