# YOLOv5's settings for strong augmentation.
recipe: yolov5
lrf: 0.1
cls: 0.3
obj: 0.7
scale: 0.9
mixup: 0.1
copy_paste: 0.1
