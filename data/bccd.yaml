# Blood cells, from Shenggan/BCCD_Dataset (MIT licence).
archives:
  - address: https://github.com/Shenggan/BCCD_Dataset/archive/d272fb14cdff6e473fafeeeba32aba5f560e9e43.zip
path: BCCD_Dataset-d272fb14cdff6e473fafeeeba32aba5f560e9e43/BCCD
train: ImageSets/Main/train.txt
val: ImageSets/Main/val.txt
test: ImageSets/Main/test.txt
names: [RBC, WBC, Platelets]
