"""One tiny detection dataset in many forms, each with the result that a loader should give.

Each form differs in one way from the plain YOLO, COCO or VOC form. A function of `CASES` writes its form into a
folder, and returns a dict with:

    data      the yaml or folder to load, relative to the case folder
    names     class names in id order (alphabetical for VOC, which has no ids)
    boxes     val split: image file name -> [class name, x1, y1, x2, y2], in pixels of the upright image
    warns     optional: substrings the warnings must contain
    refused   in place of names and boxes: substrings the error must contain

Compare substrings ignoring case, and boxes in any order to within 0.05 pixel. Lines count from 1.
VOC corners are taken as written, with no one-pixel shift. Loading must leave every file unchanged.
"""

from __future__ import annotations

import io
import json
import xml.etree.ElementTree as ET
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image

Box = tuple[int, float, float, float, float]  # class id, x1, y1, x2, y2
Expected = dict[str, Any]


class Scene(NamedTuple):
    stem: str
    split: str
    boxes: Sequence[Box]


WIDTH, HEIGHT = 160, 120
NAMES = ("red", "green", "blue")
COLOURS = ((220, 40, 40), (40, 200, 60), (30, 50, 190))  # distinct in greyscale too
SPLITS = ("train", "val")
SCENES = (
    Scene("img1", "train", [(0, 10, 14, 58, 50), (1, 84, 60, 140, 104)]),
    Scene("img2", "train", [(2, 96, 8, 132, 72), (0, 20, 76, 64, 108)]),
    Scene("img3", "val", [(0, 12, 10, 52, 42), (1, 116, 56, 160, 100), (2, 30, 66, 74, 112)]),
    Scene("img4", "val", [(2, 100, 12, 146, 48), (0, 0, 88, 160, 108)]),
    Scene("img5", "val", [(1, 22, 30, 70, 94)]),
    Scene("img6", "val", []),  # background
)
BOM = "\ufeff"
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        ".ljust(4096, b"\0")
THUMBS_DB = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1".ljust(512, b"\0")


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode("utf-8") if isinstance(content, str) else content)


def lines(rows: Sequence[str], end: str = "\n") -> str:
    return "".join(row + end for row in rows)


def in_split(split: str) -> list[Scene]:
    return [scene for scene in SCENES if scene.split == split]


def draw(scene: Scene) -> Image.Image:
    """Fill each box with its class colour on a ramp, so that any flip or rotation shows."""
    pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:] = np.linspace(180, 250, WIDTH)[None, :, None]
    for cls, x1, y1, x2, y2 in scene.boxes:
        pixels[int(y1) : int(y2), int(x1) : int(x2)] = COLOURS[cls]
    return Image.fromarray(pixels)


def jpeg(image: Image.Image, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0, **options)
    return buffer.getvalue()


def png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def png_16_bit(image: Image.Image) -> bytes:
    return png(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257))


def jpeg_on_its_side(image: Image.Image) -> bytes:
    """Store the pixels turned left, with the EXIF orientation that turns them back."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return jpeg(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def box_row(box: Box, sep: str = " ", number: str = ".6f", cls: str = "d") -> str:
    c, x1, y1, x2, y2 = box
    values = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT
    return sep.join([format(c, cls), *(format(value, number) for value in values)])


def polygon_row(box: Box) -> str:
    """An outline whose bounding box is `box`."""
    c, x1, y1, x2, y2 = box
    points = (x1, y1 + 4), (x1 + 4, y1), (x2, y1), (x2, y2), (x1, y2)
    return " ".join([str(c), *(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in points)])


def shrunk(boxes: Sequence[Box], by: float) -> list[Box]:
    return [(c, x1 + by, y1 + by, x2 - by, y2 - by) for c, x1, y1, x2, y2 in boxes]


def loads(data: str, names: Sequence[str] = NAMES, file: str = "{}.jpg", inset: float = 0) -> Expected:
    boxes = {
        file.format(scene.stem): [[names[c], *corners] for c, *corners in shrunk(scene.boxes, inset)]
        for scene in in_split("val")
    }
    return {"data": data, "names": list(names), "boxes": boxes}


def warns(expected: Expected, *substrings: str) -> Expected:
    return {**expected, "warns": list(substrings)}


def refused(expected: Expected, *substrings: str) -> Expected:
    return {"data": expected["data"], "refused": list(substrings)}


def yolo(
    case: Path,
    *,
    root: str = "dataset",
    images: str = "images/{}",  # {} is the split
    labels: str = "labels/{}",
    file: str = "{}.jpg",  # {} is the scene's stem
    encode: Callable[[Image.Image], bytes] = jpeg,
    row: Callable[[Box], str] = box_row,
    text: Callable[[Sequence[str]], str] = lines,
    put: tuple[str, int, str] | None = None,  # stem, line number, row: replaces that line or adds it
    names: Sequence[str] = NAMES,
    classes: str | None = None,  # yaml text in place of the usual nc and names
    listed: str | None = None,  # line of a list file, with {split} and {file}
    folders: tuple[str, str] = SPLITS,  # what the splits are called on disk
    prefix: str = "",  # put before each path in the yaml
    yaml_start: str = "",
    add: Mapping[str, str | bytes] | None = None,
    remove: str | None = None,  # glob
) -> Expected:
    base, paths = case / root, {}
    for split, folder in zip(SPLITS, folders, strict=True):
        for scene in in_split(split):
            name, rows = file.format(scene.stem), [row(box) for box in scene.boxes]
            if put and put[0] == scene.stem:
                rows[put[1] - 1 : put[1]] = [put[2]]
            write(base / images.format(folder) / name, encode(draw(scene)))
            write((base / labels.format(folder) / name).with_suffix(".txt"), text(rows))
        paths[split] = f"{split}.txt" if listed else prefix + images.format(folder)
        if listed:
            entries = [listed.format(split=folder, file=file.format(s.stem)) for s in in_split(split)]
            write(base / paths[split], lines(entries))
    classes = classes or yaml.safe_dump({"nc": len(names), "names": list(names)}, allow_unicode=True)
    write(base / "data.yaml", yaml_start + yaml.safe_dump(paths) + classes)
    for path, content in (add or {}).items():
        write(base / path, content)
    for unwanted in list(base.glob(remove)) if remove else []:
        unwanted.unlink()
    return loads(f"{root}/data.yaml" if (base / "data.yaml").exists() else root, names, file)


def coco(case: Path, ids: Sequence[int] = (1, 2, 3), *, string_ids: bool = False, roboflow: bool = False) -> Expected:
    for split in SPLITS:
        folder = case / "dataset" / (split.replace("val", "valid") if roboflow else f"{split}2017")
        parent = "shapes" if roboflow else "none"
        categories = [{"id": i, "name": name, "supercategory": parent} for i, name in zip(ids, NAMES, strict=True)]
        if roboflow:  # the project itself is listed as category 0, and no box uses it
            categories.insert(0, {"id": 0, "name": parent, "supercategory": "none"})
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for number, scene in enumerate(in_split(split), 1):
            image_id = scene.stem if string_ids else number
            write(folder / f"{scene.stem}.jpg", jpeg(draw(scene)))
            images.append({"id": image_id, "file_name": f"{scene.stem}.jpg", "width": WIDTH, "height": HEIGHT})
            for c, x1, y1, x2, y2 in scene.boxes:
                keys = {"id": len(boxes) + 1, "image_id": image_id, "category_id": ids[c]}
                w, h = x2 - x1, y2 - y1
                boxes.append({**keys, "bbox": [x1, y1, w, h], "area": w * h, "iscrowd": 0, "segmentation": []})
        standard = folder.parent / "annotations" / f"instances_{folder.name}.json"
        document = {"images": images, "annotations": boxes, "categories": categories}
        write(folder / "_annotations.coco.json" if roboflow else standard, json.dumps(document, indent=1))
    return loads("dataset")


def element(parent: ET.Element, tag: str, **children: object) -> ET.Element:
    node = ET.SubElement(parent, tag)
    for key, value in children.items():
        ET.SubElement(node, key).text = str(value)
    return node


def voc(case: Path, *, filename: str = "{}.jpg", sized: bool = True, inset: float = 0, parts: bool = False) -> Expected:
    base = case / "dataset"
    for scene in SCENES:
        top = ET.Element("annotation")
        ET.SubElement(top, "filename").text = filename.format(scene.stem)
        element(top, "size", width=WIDTH if sized else 0, height=HEIGHT if sized else 0, depth=3)
        for c, x1, y1, x2, y2 in shrunk(scene.boxes, inset):
            node = element(top, "object", name=NAMES[c], pose="Unspecified", truncated=0, difficult=0)
            if parts:  # placed first, so that taking the first <bndbox> at any depth goes wrong
                element(element(node, "part", name="corner"), "bndbox", xmin=x1, ymin=y1, xmax=x1 + 8, ymax=y1 + 8)
            element(node, "bndbox", xmin=x1, ymin=y1, xmax=x2, ymax=y2)
        ET.indent(top, "\t")
        write(base / "Annotations" / f"{scene.stem}.xml", ET.tostring(top, encoding="unicode"))
        write(base / "JPEGImages" / f"{scene.stem}.jpg", jpeg(draw(scene)))
    for split in SPLITS:
        write(base / "ImageSets" / "Main" / f"{split}.txt", lines([scene.stem for scene in in_split(split)]))
    return {**loads("dataset", inset=inset), "names": sorted(NAMES)}


def keras_yolo3(case: Path) -> Expected:
    """One line per image: its path, then x1,y1,x2,y2,class in pixels for each box."""
    base = case / "dataset"
    for split in SPLITS:
        rows = []
        for scene in in_split(split):
            path = f"JPEGImages/{scene.stem}.jpg"
            write(base / path, jpeg(draw(scene)))
            rows.append(" ".join([path, *(",".join(map(str, (*corners, c))) for c, *corners in scene.boxes)]))
        write(base / f"2007_{split}.txt", lines(rows))
    write(base / "data.yaml", yaml.safe_dump({"train": "2007_train.txt", "val": "2007_val.txt", "names": list(NAMES)}))
    return loads("dataset/data.yaml")


CLASSES_TXT = {f"labels/{split}/classes.txt": lines(NAMES) for split in SPLITS}
CLUTTER = {
    "images/val/._img3.jpg": APPLE_DOUBLE,
    "labels/val/._img3.txt": APPLE_DOUBLE,
    "images/val/.DS_Store": b"\0\0\0\1Bud1",
    "images/val/Thumbs.db": THUMBS_DB,
}
FOUR_FOR_THREE = yaml.safe_dump({"nc": 4, "names": list(NAMES)})
LINE_2 = ("img3.txt", "line 2")

# No case name contains one of its own substrings, so a message cannot pass by merely quoting a path.
CASES: dict[str, Callable[[Path], Expected]] = {
    "plain": yolo,  # names as a list, with nc; the background image has an empty label file
    # Label text
    "rows_crlf": lambda d: yolo(d, text=lambda rows: lines(rows, "\r\n")),
    "rows_bom": lambda d: yolo(d, text=lambda rows: BOM + lines(rows)),
    "rows_tabs": lambda d: yolo(d, row=lambda b: box_row(b, sep="\t")),
    "rows_commas": lambda d: yolo(d, row=lambda b: box_row(b, sep=",")),
    "rows_trailing_spaces": lambda d: yolo(d, text=lambda rows: lines(rows, "  \n")),
    "rows_blank_lines": lambda d: yolo(d, text=lambda rows: "\n" + lines(rows, "\n\n \n")),
    "rows_float_class": lambda d: yolo(d, row=lambda b: box_row(b, cls=".1f")),
    "rows_scientific": lambda d: yolo(d, row=lambda b: box_row(b, number=".18e")),
    "rows_sixth_column": lambda d: warns(yolo(d, row=lambda b: box_row(b) + " 0.87"), "confidence"),
    "rows_polygons": lambda d: yolo(d, row=polygon_row),
    "rows_polygon_among_boxes": lambda d: yolo(d, put=("img3", 2, polygon_row(SCENES[2].boxes[1]))),
    # Boxes to repair
    "box_over_edge": lambda d: warns(yolo(d, put=("img3", 2, box_row((1, 116, 56, 162, 100)))), "img3.txt", "clip"),
    "box_too_wide": lambda d: warns(yolo(d, put=("img4", 2, box_row((0, -2, 88, 162, 108)))), "img4.txt", "clip"),
    "box_zero_size": lambda d: warns(yolo(d, put=("img5", 2, box_row((0, 120, 20, 120, 20)))), "img5.txt"),
    "box_repeated": lambda d: warns(yolo(d, put=("img5", 2, box_row(SCENES[4].boxes[0]))), "img5.txt", "duplicate"),
    # Layout
    "layout_label_file_missing": lambda d: yolo(d, remove="labels/val/img6.txt"),
    "layout_classes_txt": lambda d: yolo(d, add=CLASSES_TXT),
    "layout_classes_txt_no_yaml": lambda d: yolo(d, add=CLASSES_TXT, remove="data.yaml"),
    "layout_side_by_side": lambda d: yolo(d, images="{}", labels="{}"),
    "layout_labels_inside_images": lambda d: yolo(d, labels="images/{}"),
    "layout_capitalised": lambda d: yolo(d, images="Images/{}", labels="Labels/{}"),
    "layout_parent_named_images": lambda d: yolo(d, root="images/dataset"),
    "layout_roboflow": lambda d: yolo(
        d, images="{}/images", labels="{}/labels", folders=("train", "valid"), prefix="../"
    ),
    "layout_os_clutter": lambda d: yolo(d, add=CLUTTER),
    "list_dot_relative": lambda d: yolo(d, listed="./images/{split}/{file}"),
    "list_bare_relative": lambda d: yolo(d, listed="images/{split}/{file}"),
    "list_backslashes": lambda d: yolo(d, listed=".\\images\\{split}\\{file}"),
    # File names
    "file_upper_case_extension": lambda d: yolo(d, file="{}.JPG"),
    "file_dots_and_spaces": lambda d: yolo(d, file="day 1.5 {}.jpg.rf.0a1b.jpg"),
    "file_chinese": lambda d: yolo(d, file="图片{}.jpg"),
    # The yaml and its class names
    "yaml_bom": lambda d: yolo(d, yaml_start=BOM),
    "names_dict": lambda d: yolo(d, classes=yaml.safe_dump({"nc": 3, "names": dict(enumerate(NAMES))})),
    "names_without_nc": lambda d: yolo(d, classes=yaml.safe_dump({"names": list(NAMES)})),
    "names_dots_and_spaces": lambda d: yolo(d, names=("red box", "no. 2 green", "blue v1.0")),
    "names_chinese": lambda d: yolo(d, names=("红色", "绿色", "蓝色")),
    "names_like_booleans": lambda d: yolo(d, names=("yes", "no", "off"), classes="nc: 3\nnames: [yes, no, off]\n"),
    "names_like_numbers": lambda d: yolo(d, names=("1", "2", "0.50"), classes="nc: 3\nnames: [1, 2, 0.50]\n"),
    # Image encodings
    "image_exif_6": lambda d: yolo(d, encode=jpeg_on_its_side),
    "image_grey_png": lambda d: yolo(d, file="{}.png", encode=lambda im: png(im.convert("L"))),
    "image_rgba_png": lambda d: yolo(d, file="{}.png", encode=lambda im: png(im.convert("RGBA"))),
    "image_palette_png": lambda d: yolo(d, file="{}.png", encode=lambda im: png(im.quantize())),
    "image_16_bit_png": lambda d: yolo(d, file="{}.png", encode=png_16_bit),
    "image_cmyk_jpeg": lambda d: yolo(d, encode=lambda im: jpeg(im.convert("CMYK"))),
    "image_trailing_bytes": lambda d: yolo(d, encode=lambda im: jpeg(im) + b"camera trailer\0\0"),
    # Other annotation formats
    "coco_sparse_ids": lambda d: coco(d, ids=(1, 7, 90)),
    "coco_string_ids": lambda d: coco(d, string_ids=True),
    "coco_roboflow": lambda d: coco(d, roboflow=True),
    "voc_wrong_filename": lambda d: voc(d, filename="before_renaming_{}.png"),
    "voc_size_zero": lambda d: voc(d, sized=False),
    "voc_float_corners": lambda d: voc(d, inset=0.25),
    "voc_parts": lambda d: voc(d, parts=True),
    "keras_yolo3": keras_yolo3,
    # Forms to refuse
    "bad_unnormalised_row": lambda d: refused(yolo(d, put=("img3", 2, "1 138 78 44 44")), *LINE_2, "pixel"),
    "bad_id_too_high": lambda d: refused(yolo(d, put=("img3", 2, "3 0.8625 0.65 0.275 0.366667")), *LINE_2, "class"),
    "bad_short_row": lambda d: refused(yolo(d, put=("img3", 2, "1 0.8625 0.65 0.275")), *LINE_2),
    "bad_not_a_number": lambda d: refused(yolo(d, put=("img3", 2, "1 nan 0.65 0.275 0.366667")), *LINE_2, "nan"),
    "bad_unannotated": lambda d: refused(yolo(d, remove="labels/*/*.txt"), "no labels", "img", ".txt"),
    "bad_class_count": lambda d: refused(yolo(d, classes=FOUR_FOR_THREE), "data.yaml", "nc", "names"),
    "bad_undecodable": lambda d: refused(yolo(d, add={"images/val/img3.jpg": "<html>404</html>\n"}), "img3.jpg"),
}
