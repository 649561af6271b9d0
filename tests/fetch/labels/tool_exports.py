"""One image with one car at BOX, as each labelling tool writes it."""

import json

BOX = (8, 8, 24, 16)


def cvat(shapes='<box label="car" occluded="0" xtl="8.00" ytl="8.00" xbr="32.00" ybr="24.00"/>', name="a.jpg"):
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta><task><name>t</name></task>'
        f'</meta><image id="0" name="{name}" width="96" height="64">{shapes}<tag label="day"/></image></annotations>'
    )


def studio_result(kind="rectanglelabels", bbox=BOX, **value):
    sides = zip(("x", "y", "width", "height"), bbox, (0.96, 0.64) * 2, strict=False)
    value = {name: side / percent for name, side, percent in sides} | value
    value |= {kind: value.get(kind, ["car"])} if kind.endswith("labels") else {}
    return {"id": "r1", "to_name": "image", "type": kind, "original_width": 96, "original_height": 64, "value": value}


def studio(*results, image="/data/upload/3/0a1b2c3d-a.jpg", others=()):
    annotations = [{"result": results or [studio_result()], "was_cancelled": False}, *others]
    return json.dumps([{"id": 1, "data": {"image": image}, "annotations": annotations, "predictions": [4]}])


def labelme(shape_type="rectangle", points=((32, 24), (8, 8))):
    shapes = [{"label": "car", "points": points, "shape_type": shape_type, "group_id": None}]
    return json.dumps(
        {"shapes": shapes, "imagePath": "old.jpg", "imageData": None, "imageWidth": 96, "imageHeight": 64}
    )


TENSORFLOW_CSV = "filename,width,height,class,xmin,ymin,xmax,ymax\n\na.jpg,96,64,car,8,8,32,24\n"
