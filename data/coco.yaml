# COCO 2017, by the COCO Consortium: a 20 GB download. The classes come from its annotations.
archives:
  - address: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
  - address: http://images.cocodataset.org/zips/val2017.zip
  - address: http://images.cocodataset.org/zips/train2017.zip
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json
