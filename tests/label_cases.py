"""One tiny dataset as labelling tools and benchmarks save it. Each function writes its form into the current folder."""

import json
import math
from pathlib import Path

from dataset_cases import jpeg, write
from PIL import Image

WIDTH = 160
HEIGHT = 120
BOXES = {  # class name, x1, y1, x2, y2
    "a.jpg": [("car", 40, 44, 100, 56), ("van", 10, 70, 30, 110)],
    "b.jpg": [("van", 45, 47, 105, 59)],
    "c.jpg": [("car", 50, 20, 70, 62)],
}
NAMES = ("car", "van")


def write_images(folder, names=BOXES):
    for name in names:
        path = Path(folder, name)
        write(path, jpeg(Image.new("RGB", (WIDTH, HEIGHT)), comment=str(path).encode()))


def write_each(folder, suffix, text_of):
    """Writes a label file for each image, from its boxes."""
    for name, boxes in BOXES.items():
        write(Path(folder, name).with_suffix(suffix), text_of(boxes))


def rows(row_of):
    return lambda boxes: "".join(f"{row_of(*box)}\n" for box in boxes)


def all_rows(row_of):
    return "".join(f"{row_of(file, *box)}\n" for file, boxes in BOXES.items() for box in boxes)


def fractions(*values):
    return " ".join(f"{value / (WIDTH, HEIGHT)[index % 2]:.6f}" for index, value in enumerate(values))


def yolo_row(name, x1, y1, x2, y2):
    return f"{NAMES.index(name)} {fractions((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)}"


def on_its_side(x1, y1, x2, y2):
    """The corners that give this box when they are turned by a right angle about their centre."""
    shift = ((x2 - x1) - (y2 - y1)) / 2
    return x1 + shift, y1 - shift, x2 - shift, y2 + shift


def diamond(x1, y1, x2, y2):
    """The four corners of a parallelogram whose hull is this box."""
    return x1 + 3, y1, x2, y1 + 3, x2 - 3, y2, x1, y2 - 3


def tags(**values):
    return "".join(f"<{key}>{value}</{key}>" for key, value in values.items())


def voc_file(object_of):
    size = tags(size=tags(width=WIDTH, height=HEIGHT))
    return lambda boxes: tags(annotation=size + "".join(tags(object=object_of(*box)) for box in boxes))


def bndbox(x1, y1, x2, y2):
    return tags(xmin=x1, ymin=y1, xmax=x2, ymax=y2)


def labelme_file(shapes):
    return json.dumps(
        {"version": "5.5.0", "shapes": shapes, "imageData": None, "imageWidth": WIDTH, "imageHeight": HEIGHT}
    )


def labelme_boxes(boxes):
    # Corners are saved in the order that they were clicked.
    return labelme_file(
        [{"label": name, "shape_type": "rectangle", "points": [[x2, y1], [x1, y2]]} for name, x1, y1, x2, y2 in boxes]
    )


def cvat_file(shapes_by_image, subset_of=lambda _: "default"):
    images = "".join(
        f'<image id="{number}" name="{name}" subset="{subset_of(name)}" width="160" height="120">{shapes}</image>\n'
        for number, (name, shapes) in enumerate(shapes_by_image.items())
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{images}</annotations>\n'


def cvat_box(name, x1, y1, x2, y2, rotation=0):
    return f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" rotation="{rotation}"></box>'


def studio_region(name, x1, y1, x2, y2, rotation=0):
    place = {"x": x1 / 1.6, "y": y1 / 1.2, "width": (x2 - x1) / 1.6, "height": (y2 - y1) / 1.2}
    return {"type": "rectanglelabels", "value": place | {"rotation": rotation, "rectanglelabels": [name]}}


def studio_task(address, results):
    return {"annotations": [{"result": results, "was_cancelled": False}], "data": {"image": address}}


def csv_text(files=BOXES):
    lines = [",".join(map(str, (file, WIDTH, HEIGHT, *box))) for file in files for box in BOXES[file]]
    return "\n".join(("filename,width,height,class,xmin,ymin,xmax,ymax", *lines, ""))


def yolo(images="images", labels="labels", row_of=yolo_row):
    write_images(images)
    write_each(labels, ".txt", rows(row_of))
    write(Path("classes.txt"), "\n".join(NAMES))


def labelme():
    write_images(".")
    write_each(".", ".json", labelme_boxes)
    write(Path("labels.txt"), "__ignore__\n_background_\ncar\nvan\n")


def cvat():
    write_images("images")
    write(Path("annotations.xml"), cvat_file({file: rows(cvat_box)(boxes) for file, boxes in BOXES.items()}))


def label_studio():
    """The export has no images, and its addresses have the names that the uploads were given."""
    write_images("photos")
    tasks = [
        studio_task(f"/data/upload/1/0a1b2c3d-{file}", [studio_region(*box) for box in boxes])
        for file, boxes in BOXES.items()
    ]
    write(Path("project-1.json"), json.dumps(tasks))


def tensorflow_csv():
    write_images("train")
    write(Path("train/_annotations.csv"), csv_text())


def dota(labels="labelTxt"):
    write_images("train/images")
    objects = rows(lambda name, *corners: " ".join(map(str, (*diamond(*corners), name, 0))))
    write_each(f"train/{labels}", ".txt", lambda boxes: f"imagesource:drawn\ngsd:0.1\n{objects(boxes)}")


def visdrone():
    write_images("Drone-DET-train/images")
    row = rows(lambda name, x1, y1, x2, y2: f"{x1},{y1},{x2 - x1},{y2 - y1},1,{4 + NAMES.index(name)},0,0,")
    write_each("Drone-DET-train/annotations", ".txt", row)


def darknet():
    yolo("obj", "obj")
    Path("classes.txt").rename("bars.names")
    write(Path("train.txt"), "data/obj/a.jpg\ndata/obj/b.jpg\n")
    write(Path("test.txt"), "data/obj/c.jpg\n")
    write(Path("obj.data"), "classes= 2\rtrain  = data/train.txt\rvalid  = data/test.txt\rnames = data/bars.names\r")


def cvat_turned_coco():
    write_images("images")
    annotations = []
    for file, boxes in BOXES.items():
        for name, *corners in boxes:
            x1, y1, x2, y2 = on_its_side(*corners)
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "attributes": {"rotation": 90.0}}
            annotations.append({"image_id": file, "category_id": NAMES.index(name), **box})
    images = [{"id": file, "file_name": file} for file in BOXES]
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    document = {"categories": categories, "images": images, "annotations": annotations}
    write(Path("annotations/instances_default.json"), json.dumps(document))


def cvat_turned_voc():
    write_images("JPEGImages")
    rotation = tags(attribute=tags(name="rotation", value=270.0))
    text_of = voc_file(
        lambda name, *corners: tags(name=name, bndbox=bndbox(*on_its_side(*corners)), attributes=rotation)
    )
    write_each("Annotations", ".xml", text_of)


def rolabelimg():
    def object_of(name, x1, y1, x2, y2):
        return tags(
            name=name, robndbox=tags(cx=(x1 + x2) / 2, cy=(y1 + y2) / 2, w=y2 - y1, h=x2 - x1, angle=math.pi / 2)
        )

    write_images(".")
    write_each(".", ".xml", voc_file(object_of))


def yolo_obb():
    yolo(row_of=lambda name, *corners: f"{NAMES.index(name)} {fractions(*diamond(*corners))}")


def keypoints(points_of):
    yolo(row_of=lambda name, *corners: f"{yolo_row(name, *corners)} {points_of(*corners)}")


def gbk_xml():
    write_images(".")
    text_of = voc_file(lambda name, *corners: tags(name=name, pose="正面", bndbox=bndbox(*corners)))
    write_each(".", ".xml", lambda boxes: f'<?xml version="1.0" encoding="gb2312"?>{text_of(boxes)}'.encode("gbk"))


def notes_and_strays():
    yolo()
    write(Path("说明.txt"), "数据集的说明".encode("gbk"))
    write(Path("notes.txt"), "The best photo is sample.jpg\n")
    write(Path("params.yaml"), "train:\n  epochs: 3\nval: true\n")
    write(Path("broken.yaml"), "train: [\n")
    write(Path("coco.data"), "train = /home/someone/coco/trainvalno5k.txt\n")
    write(Path("images/demo.gif"), b"GIF89a")
    write(Path("images/a.json"), '{"camera": "left", "exposure": 0.01}')
    write(Path("labels/classes.txt"), "")


def yaml_beside(text, folder="set/train"):
    yolo(f"{folder}/images", f"{folder}/labels")
    write(Path("data.yaml"), text)


def chinese_splits():
    yolo("训练集/images", "训练集/labels")
    for folder, file in (("验证集", "b"), ("测试集", "c")):
        for path in list(Path("训练集").glob(f"*/{file}.*")):
            write(Path(folder, *path.parts[1:]), path.read_bytes())
            path.unlink()


def respelt_labels():
    yolo()
    Path("labels/a.txt").rename("labels/%61.txt")
    Path("labels/b.txt").rename("labels/b.jpg.txt")
    Path("labels/c.txt").rename("labels/0a1b2c3d__c.txt")


READ = {  # each gives BOXES, and warns with the words beside it
    "labelme": (labelme, ""),
    "cvat": (cvat, ""),
    "label_studio": (label_studio, ""),
    "tensorflow_csv": (tensorflow_csv, ""),
    "dota": (dota, "Turned boxes"),
    "dota_in_labels": (lambda: dota("labels"), "Turned boxes"),
    "visdrone": (visdrone, ""),
    "darknet": (darknet, ""),
    "cvat_turned_coco": (cvat_turned_coco, "Turned boxes"),
    "cvat_turned_voc": (cvat_turned_voc, "Turned boxes"),
    "rolabelimg": (rolabelimg, "Turned boxes"),
    "yolo_obb": (yolo_obb, "Turned boxes"),
    "plate_corners": (lambda: keypoints(lambda x1, y1, x2, y2: fractions(x1, y1, x2, y1, x2, y2, x1, y2)), "keypoints"),
    "absent_landmarks": (lambda: keypoints(lambda *_: "-1.0 " * 10), "keypoints"),
    "visible_keypoints": (lambda: keypoints(lambda x1, y1, *_: f"{fractions(x1, y1)} 2 0 0 0 0 0 0"), "keypoints"),
    "gbk_xml": (gbk_xml, ""),
    "notes_and_strays": (notes_and_strays, "format that is not read"),
    "wide_comma": (lambda: yaml_beside("train: set/train/images\nnames: [car\uff0cvan]"), ""),
    "moved_root": (lambda: yaml_beside("path: /Users/me/work/set\ntrain: train/images\nnames: [car, van]"), ""),
    "moved_split": (lambda: yaml_beside("train: D:\\work\\set\\train\\images\nnames: [car, van]"), ""),
    "chinese_splits": (chinese_splits, ""),
    "respelt_labels": (respelt_labels, "written differently"),
}


def beside_images(file, text, images="train"):
    write_images(images)
    write(Path(file), text)


def kitti(images, labels):
    write_images(images)
    write_each(
        labels, ".txt", rows(lambda *box: "{} 0.00 0 -1.5 {} {} {} {} 1.5 1.6 3.9 1.0 1.7 20.0 -1.5".format(*box))
    )


def folds():
    yolo(".", ".")
    for name, files in {"train1": "ab", "test1": "c", "train2": "c", "test2": "ab"}.items():
        write(Path(f"{name}.txt"), "".join(f"{file}.jpg\n" for file in files))


def mixed_sidecars():
    yolo(".", ".")
    Path("c.txt").unlink()
    write(Path("c.json"), labelme_boxes(BOXES["c.jpg"]))


def mixed_folders():
    yolo("day1", "day1")
    beside_images("day2/_annotations.csv", csv_text(), "day2")


def nested_xml():
    write_images("images")
    points = tags(point="47.0,29.8") * 4
    write_each("annotations", ".xml", lambda _: tags(annotation=tags(objects=tags(object=tags(points=points)))))


def two_exports():
    cvat()
    write(Path("boxes.csv"), csv_text())


CREATEML = [
    {"image": "a.jpg", "annotations": [{"label": "car", "coordinates": {"x": 7, "y": 5, "width": 6, "height": 2}}]}
]
REFUSED = {  # each with words of its error
    "createml": (lambda: beside_images("train/boxes.json", json.dumps(CREATEML)), "boxes.json holds CreateML"),
    "long_createml": (lambda: beside_images("train/boxes.json", json.dumps(CREATEML * 3000)), "holds CreateML"),
    "imagefolder": (
        lambda: beside_images("train/metadata.jsonl", '{"file_name": "a.jpg", "objects": {"bbox": [[4, 4, 6, 2]]}}'),
        "metadata.jsonl holds Hugging Face",
    ),
    "kitti": (lambda: kitti("training/image_2", "training/label_2"), "a.txt holds KITTI"),
    "kitti_in_labels": (lambda: kitti("images", "labels"), "a.txt holds KITTI"),
    "mot": (
        lambda: beside_images("train/S1/gt/gt.txt", "1,1,40,44,60,12,1,1,1.0\n", "train/S1/img1"),
        "gt.txt holds MOT",
    ),
    "open_images": (
        lambda: beside_images("labels/detections.csv", "ImageID,Source,LabelName,XMin,XMax,YMin,YMax\n", "data"),
        "detections.csv holds Open Images",
    ),
    "unknown_table": (lambda: beside_images("boxes.csv", "id,x,y,w,h\na,1,2,3,4\n"), "boxes.csv seems to hold labels"),
    "cvat_video": (
        lambda: beside_images("annotations.xml", "<annotations><version>1.1</version><track/></annotations>"),
        "Export the task as 'CVAT for images'",
    ),
    "export_without_images": (
        lambda: write(Path("annotations.xml"), cvat_file({"a.jpg": ""})),
        "annotations.xml holds labels, but there are no images",
    ),
    "empty_export": (lambda: beside_images("annotations.xml", ""), "annotations.xml is empty"),
    "misplaced_labels": (lambda: yolo("photos", "boxes"), "a.txt is a YOLO label file"),
    "folds": (folds, "train1.txt, train2.txt"),
    "fold_folders": (lambda: [yolo(f"fold{n}/train", f"fold{n}/train") for n in (1, 2)], "fold1, fold2"),
    "mixed_sidecars": (mixed_sidecars, "c.json is in another format"),
    "unread_beside_csv": (
        lambda: (beside_images("1/x.csv", csv_text(), "1"), beside_images("2/x.json", json.dumps(CREATEML), "2")),
        "x.json holds CreateML",
    ),
    "mixed_folders": (mixed_folders, "_annotations.csv is in another format"),
    "nested_xml": (nested_xml, "a.xml is not Pascal VOC"),
    "two_exports": (two_exports, "both label a.jpg"),
    "track_ids": (lambda: yolo(row_of=lambda *box: yolo_row(*box).replace(" ", " 0 ", 1)), "Remove the second column"),
    "high_track_ids": (
        lambda: yolo(row_of=lambda *box: yolo_row(*box).replace(" ", " 17 ", 1)),
        "Remove the second column",
    ),
    "angle_in_degrees": (lambda: yolo(row_of=lambda *box: yolo_row(*box) + " 45"), "If it is an angle"),
    "wide_comma_among_others": (lambda: yaml_beside("train: set\nnames: [car\uff0cbus, van]"), "full-width comma"),
    "moved_split_is_absent": (
        lambda: yaml_beside("train: /content/train/images\nval: /content/valid/images\nnames: [car, van]", "."),
        "nothing at",
    ),
}
