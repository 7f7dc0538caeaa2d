"""The same rendered frames, written in every layout with that layout's own encoding."""

import json
from fractions import Fraction

import numpy as np
from PIL import Image
from scipy.io import savemat

from unite.building import splits
from unite.building.resolve import resolve
from unite.data.synthetic.rooms import CLASS_NAMES, Rooms, render
from unite.settings.layers import Layer
from unite.utils.isolation import isolated

SIZES = ((40, 48),) * 3
CITYSCAPES_IDS = np.array([7, 8, 11, 12, 13, 17], np.uint8)  # of training ids 0 to 5


def frame(index, size=SIZES[0]):
    """Exact labels. Three rows of seg, two columns of normal and a row of depth are invalid."""
    maps = render(Rooms("train", 0, size).scene(index), size)
    maps["seg"][:3], maps["normal"][:, :2], maps["depth"][-1] = 255, 0, 0
    return maps


def frames(sizes):
    """0, 1... for training and 100, 101... for validation."""
    for split, first in (("train", 0), ("val", 100)):
        for index, size in enumerate(sizes, first):
            yield split, index, frame(index, size)


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    else:
        image = values if isinstance(values, Image.Image) else Image.fromarray(values)
        image.save(path, **options)
    return path


def add_line(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"{line}\n")


def normal_bytes(normal, half=127.5, invalid=255):
    return np.where(normal.any(-1, keepdims=True), np.round((normal + 1) * half), invalid).astype(
        "B"
    )


def steps(depth, per_metre=1000):
    return np.round(depth * per_metre).astype(np.uint16)


def write_list_layout(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        save(root / f"img/{index}.png", maps["image"])
        files = {
            "seg": maps["seg"],
            "normal_mask": normal_bytes(maps["normal"]),
            "depth": steps(maps["depth"]),
        }
        for name, values in files.items():
            save(root / f"{name}/{index}.png", values)
            listed = f"list/{'training' if split == 'train' else 'testing'}_{name}.txt"
            add_line(root / listed, f"/img/{index}.png /{name}/{index}.png")
    return root


def write_nyud_mt(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        add_line(root / f"gt_sets/{split}.txt", index)
        save(root / f"images/{index}.png", maps["image"])
        save(root / f"segmentation/{index}.png", maps["seg"] + 1)  # 255 wraps to 0
        save(root / f"depth/{index}.npy", maps["depth"])
        if index % 2:
            save(root / f"normals/{index}.png", normal_bytes(maps["normal"], invalid=127))
        else:
            save(root / f"normals/{index}.npy", maps["normal"])
    return root


def write_arrays(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        save(root / f"{split}/image/{index}.npy", maps["image"] / 255)
        save(root / f"{split}/label/{index}.npy", maps["seg"].astype(np.int8).astype(np.float64))
        save(root / f"{split}/normal/{index}.npy", maps["normal"].astype(np.float64))
        save(root / f"{split}/depth/{index}.npy", maps["depth"][..., None])
    return root


def write_cityscapes(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        key, fx = f"{split}/ulm/ulm_{index:06d}_000019", 500 + index
        save(root / f"leftImg8bit/{key}_leftImg8bit.png", maps["image"])
        ids = CITYSCAPES_IDS[maps["seg"].clip(max=5)]
        ids[:3] = [[0], [9], [29]]  # unlabelled, parking and caravan
        save(root / f"gtFine/{key}_gtFine_labelIds.png", ids)
        disparity = steps(0.2 * fx / np.where(maps["depth"], maps["depth"], np.inf), 256) + 1
        disparity[-1, ::2] = 0
        save(root / f"disparity/{key}_disparity.png", disparity)
        camera = {"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": fx, "fy": 1}}
        add_line(root / f"camera/{key}_camera.json", json.dumps(camera))
    return root


def write_pascal_context(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        stem = f"2008_{index:06d}"
        add_line(root / f"ImageSets/Context/{split}.txt", stem)
        save(root / f"JPEGImages/{stem}.jpg", maps["image"], quality=100, subsampling=0)
        seg, normal = maps["seg"], normal_bytes(maps["normal"], invalid=30)
        if index % 2:  # VOC's label wins, and labels of another size are resized
            save(root / f"semseg/VOC12/{stem}.png", seg.repeat(2, 0).repeat(3, 1))
            seg, normal = 0 * seg, normal.repeat(2, 1)
        save(root / f"semseg/pascal-context/{stem}.png", seg)
        save(root / f"normals_distill/{stem}.png", normal)
        (root / "pascal-context/trainval").mkdir(parents=True, exist_ok=True)
        context = np.where(maps["normal"].any(-1), 440, 420).astype(np.uint16)  # wall, sky
        savemat(root / f"pascal-context/trainval/{stem}.mat", {"LabelMap": context})
    return root


def write_taskonomy(root, sizes=SIZES, folder="{building}/{domain}"):
    for split, index, maps in frames(sizes):
        depth = steps(maps["depth"], 512)
        depth[-1] = 65535
        for domain, end, values in (
            ("rgb", "rgb", maps["image"]),
            ("segment_semantic", "segmentsemantic", maps["seg"] + 1),
            ("normal", "normal", normal_bytes(maps["normal"], half=127, invalid=128)),
            ("depth_zbuffer", "depth_zbuffer", depth),
        ):
            where = folder.format(
                building={"train": "ihlen", "val": "noxapater"}[split], domain=domain
            )
            save(root / where / f"point_{index}_view_0_domain_{end}.png", values)
    (root / "tiny.csv").write_bytes(
        b"id,train,val,test\rihlen,1,0,0\rnoxapater,0,1,0\ruvalda,0,0,1"
    )
    return root


def write_taskonomy_by_domain(root, sizes=SIZES):
    return write_taskonomy(root, sizes, "{domain}/taskonomy/{building}")


def write_folder(root, sizes=SIZES):
    for split, index, maps in frames(sizes):
        save(root / f"{split}/images/{index}.png", maps["image"])
        save(root / f"{split}/seg/{index}.png", maps["seg"])
        save(root / f"{split}/normal/{index}.png", normal_bytes(maps["normal"]))
        save(root / f"{split}/depth/{index}.png", steps(maps["depth"]))
    add_line(root / "class_names.txt", "\n".join(CLASS_NAMES))
    return root


def settings(root, name="folder", tasks=("seg", "normal", "depth"), **more):
    """In the names of `more`, two underscores stand for a dot."""
    values = {"DATASET_NAME": name, "DATASET_DIR": str(root), "MTL.TASKS": list(tasks)}
    return values | {key.replace("__", "."): value for key, value in more.items()}


@isolated()
def validation_set(*arguments, **more):
    return splits.validation_samples(resolve([Layer(settings(*arguments, **more), "test")]))


def arrays(sample):
    return {k: (v.permute(1, 2, 0) if v.ndim == 3 else v).numpy() for k, v in sample.items()}


TIMES = [0, 40, 80, 200, 240]  # milliseconds, as uneven as a phone's


def film(path, pictures, turn=0):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("png", 25)
        (stream.height, stream.width), stream.pix_fmt = pictures[0].shape[:2], "rgb24"
        stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn)
        for time, picture in zip(TIMES, pictures, strict=True):
            own = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            own.pts, own.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(own))
        container.mux(stream.encode())
    return path
