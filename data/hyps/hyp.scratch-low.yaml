# YOLOv5's default settings.
recipe: yolov5
