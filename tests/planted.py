"""Known shortcuts in real photographs, for the figures in the docs.

    GMBM_DATA=... python tests/planted.py repair|skin|price|found

It needs UTKFace, BAR, CelebA and the ISIC trap sets, and the model hub, and takes some minutes.
"""

import sys
import time
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, TensorDataset

from gmbm_utils import Study, discover, fit, repair
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.celeba import attribute_table
from gmbm_utils.engine.datasets.utkface import annotation_table
from gmbm_utils.tools.examples import photo_table

SIZE = 96


def faces(start, count, size=SIZE):
    table = annotation_table(Workspace.locate()).sample(frac=1, random_state=0)[start:][:count]
    images = [Image.open(path).convert("RGB").resize((size, size)) for path in table["path"]]
    return images, table["male"].to_numpy(int)


def planted(labels, share, seed=0):
    """On that share of one class, and on the rest of the other."""
    return (np.random.default_rng(seed).random(len(labels)) < share) == labels


def with_square(image, rng):
    left, top = rng.integers(2, SIZE - 14, 2).tolist()
    marked = image.copy()
    ImageDraw.Draw(marked).rectangle([left, top, left + 11, top + 11], (0, 200, 255))
    return marked


def marked_faces(start, count, share=0.95):
    images, labels = faces(start, count)
    marks, rng = planted(labels, share, start), np.random.default_rng(start)
    pixels = np.array([with_square(x, rng) if m else x for x, m in zip(images, marks, strict=True)])
    tensors = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return TensorDataset(tensors.permute(0, 3, 1, 2), torch.tensor(labels)), marks


def fine_tuned(data):
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    optimiser = torch.optim.Adam(model.parameters(), 5e-4)
    for _ in range(2):
        for images, labels in DataLoader(data, 32, shuffle=True):
            optimiser.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimiser.step()
    return model.eval()


def worst_group(model, data, marks):
    images, labels = data.tensors
    with torch.no_grad():
        right = (torch.cat([model(x) for x in images.split(64)]).argmax(1) == labels).numpy()
    return min(
        100 * right[(labels.numpy() == y) & (marks == m)].mean() for y in (0, 1) for m in (0, 1)
    )


def repair_story(model=None):
    model = model or fine_tuned(marked_faces(0, 1500)[0])
    data, marks = marked_faces(1500, 3000)
    started = time.perf_counter()
    found = discover(data, model=model)
    print(found)
    for each in found.shortcuts:
        agreement = np.mean((found.attributes[each.name] == "B") == marks)
        print(f"{each.name} is the mark on {max(agreement, 1 - agreement):.1%}.")
    print(f"discover: {time.perf_counter() - started:.0f} s")
    # The given rows have few conflicts, so fresh faces with the mark on half settle it.
    fresh = marked_faces(4500, 1200, 0.5)
    print(f"Worst group of fresh faces, before: {worst_group(model, *fresh):.1f}", flush=True)
    for method in ("auto", "gmbm"):
        started = time.perf_counter()
        repaired = repair(model, data, bias=marks, method=method)
        print(repaired, f"\n{method}: {time.perf_counter() - started:.0f} s")
        print(f"Worst group of fresh faces: {worst_group(repaired.model, *fresh):.1f}", flush=True)


def training_rows(dataset, seed, count=1000):
    rows = photo_table(Study("full").dataset(dataset, seed=seed)).query("split == 'train'")
    return rows.sample(count, random_state=seed).reset_index(drop=True).drop(columns="split")


def agreement(sides, rows, mark):
    """As a mean over the pairs of a class and a value, so that chance is 50."""
    share = (sides == (rows[mark] == rows[mark].max())).groupby([rows["label"], rows[mark]]).mean()
    return 100 * max(share.mean(), 1 - share.mean())


def natural_marks(marks=("ruler", "dark_corner", "hair")):
    """On 1,000 training lesions: the best candidate's agreement with each, and that from marks."""

    scores = []
    for seed in range(3):
        rows = training_rows("isic-trap", seed)
        marked = {}
        for mark in marks:
            with_it = rows.index[rows[mark] == "present"]
            with_it = with_it[: min(30, len(with_it) // 2)]  # half are left to score
            without = rows.index[rows[mark] == "absent"][: 60 - len(with_it)]
            marked |= {(mark, "random"): rows.index[:60], (mark, "sought"): with_it.union(without)}
        given = pd.concat(
            pd.DataFrame({"image": rows["file"], "value": rows[mark]})
            .loc[chosen]
            .assign(attribute=f"{mark} {how}")
            for (mark, how), chosen in marked.items()
        )
        found = discover(rows[["file", "label"]], "file", marks=given, seed=seed).attributes
        for mark in marks:
            each = [agreement(x == "B", rows, mark) for _, x in found.filter(like="short").items()]
            scores.append({"mark": mark, "best": max(each)})
            for how in ("random", "sought"):
                rest = rows.drop(marked[mark, how])
                spread = found[f"{mark} {how}"][rest.index] == "present"
                scores[-1][f"60 {how} marks"] = agreement(spread, rest, mark)
    print(pd.DataFrame(scores).groupby("mark").mean().round(1))


def prices():
    """What `fit` with classes alone loses to its own ERM, on test rows like the training rows."""
    skin, people = (photo_table(Study("full").dataset(x)) for x in ("isic-trap", "celeba-blond"))
    hats = attribute_table(Workspace.locate().data)["Wearing_Hat"]
    tasks = {mark: skin.assign(label=skin[mark]) for mark in ("hair", "ruler", "dark_corner")}
    tasks["hat"] = people.assign(label=hats[people["file"].str[-10:]].to_numpy())
    tasks["action"] = training_rows("bar", 0, 1941)
    losses = []
    for name, rows in tasks.items():
        for seed in range(3):
            rows = rows.sample(frac=1, random_state=seed)
            each = rows.groupby("label").head(min(800, rows["label"].value_counts().min()))
            is_train = each.groupby("label").cumcount() < 480 // each["label"].nunique()
            each = each[["file", "label"]].assign(split=np.where(is_train, "train", "test"))
            for price in (2, 100):
                with TemporaryDirectory() as folder:
                    fitted = fit(each, "file", out=folder, seed=seed, options={"price": price})
                (compared,) = fitted.audit.comparisons.values()
                losses.append((name, price, -compared["group_mean"]["change"], (~is_train).sum()))
                print(*losses[-1], flush=True)
    frame = pd.DataFrame(losses, columns=["task", "price", "loss", "test rows"])
    print(frame.groupby(["task", "price"])["loss"].agg(["mean", "max"]).round(1))


def candidates_found():
    """Whether the first three candidates hold a known shortcut, and how many stand with none."""
    digits = Study("full").dataset(q=0.1)
    for seed in range(3):
        images, labels = faces(0, 1000)
        marks, rng = planted(labels, 0.9, seed), np.random.default_rng(0)
        squares = [with_square(x, rng) for x in images]
        squared = [x if m else plain for x, m, plain in zip(squares, marks, images, strict=True)]
        some = digits.train.sample(1000)
        plain = [Image.fromarray((x != x[0, 0]).any(2)) for x in digits.images.array[some.rows]]
        tasks = {x: training_rows(x, seed) for x in ("isic-trap", "celeba-blond", "utkface")}
        skin = tasks["isic-trap"]
        tasks["square"] = pd.DataFrame({"file": squared, "label": labels, "square": marks})
        tasks["plain digits"] = pd.DataFrame({"file": plain, "label": some.labels})
        tasks["random labels"] = skin[["file"]].assign(label=rng.permutation(skin["label"]))
        for name, rows in tasks.items():
            files = rows["file"].tolist()
            if isinstance(files[0], str):
                found = discover(rows[["file", "label"]], "file", seed=seed)
            else:
                found = discover((files, rows["label"].to_numpy()), seed=seed)
            standing = [x.name for x in found.shortcuts if not x.is_set_apart]
            best = {
                mark: round(max(agreement(found.attributes[x] == "B", rows, mark) for x in first))
                for mark in rows.columns.drop(["file", "label"])
                if (first := standing[:3])
            }
            print(name, seed, f"{len(standing)} of {len(found.shortcuts)} stand", best, flush=True)


if __name__ == "__main__":
    stories = {"repair": repair_story, "skin": natural_marks}
    (stories | {"price": prices, "found": candidates_found})[sys.argv[1]]()
