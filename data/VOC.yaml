# PASCAL VOC: train on 2007 and 2012 trainval (16,551 images), validate on 2007 test (4,952).
archives:
  - address: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
    md5: c52e279531787c972589f7e41ab4ae64
  - address: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    md5: b6e924de25625d8de591ea690078ad9f
  - address: https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
    md5: 6cd6e144f989b92b3379bac3b3de84fd
path: VOCdevkit
train: [VOC2007/ImageSets/Main/trainval.txt, VOC2012/ImageSets/Main/trainval.txt]
val: VOC2007/ImageSets/Main/test.txt
names: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike, person,
  pottedplant, sheep, sofa, train, tvmonitor
]
