# YOLOv8's loss on any network: an anchor-free head, task-aligned assignment, and DFL beside the box term.
loss: v8
box_loss: ciou
