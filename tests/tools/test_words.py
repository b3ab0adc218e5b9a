"""Tags, described classes, named candidates and measured properties."""

import io
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter
from torch import nn

from gmbm_utils import (
    InputError,
    Preprocessing,
    audit,
    discover,
    export_onnx,
    fit,
    predict,
    register_backbone,
    tag,
)
from gmbm_utils.cli import main
from gmbm_utils.engine.core.images import read_image
from gmbm_utils.engine.networks.embeddings import Embedder
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.engine.networks.siglip import Tower


@pytest.fixture
def reader(siglip, monkeypatch):
    """One that understands two things: red at the top left, and blue at the foot."""
    monkeypatch.setenv("GMBM_TEXT_MODEL", siglip)

    def images(self, files):
        pixels = np.stack([read_image(path, 32) for path in files.paths]) / 255
        found = [pixels[:, :8, :8, 0], pixels[:, 16:, :, 2], pixels[:, 8:16, :, 1]]
        return np.column_stack([x.mean((1, 2)) - 0.45 for x in found]).astype("f")

    def phrases(self, phrases):
        words = [("red", "plain"), ("blue", "dull"), ("green", "grey")]
        signs = [[(a in x.split()) - (b in x.split()) for a, b in words] for x in phrases]
        return np.array(signs, "f") + [0, 0, 0.01]

    monkeypatch.setattr(ImageText, "images", images)
    monkeypatch.setattr(ImageText, "phrases", phrases)


@pytest.fixture
def backbone():
    return register_backbone(
        nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten()), Preprocessing(32)
    )


@pytest.fixture
def photos(tmp_path):
    def make(n=240, agreement=0.9, wrong_labels=0.0, gap=16):
        rng = np.random.default_rng(0)
        y, is_test = np.arange(n) % 2, np.arange(n) >= 0.7 * n
        mark = np.where(rng.random(n) < np.where(is_test, 0.5, agreement), y, 1 - y)
        for i in range(n):
            pixels = rng.integers(40, 130, (32, 32, 3)) + 0.0
            pixels[16:, :, 2] += 22 + gap * y[i] + rng.normal(0, 4)
            pixels[:8, :8, 0] += 70 * mark[i]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{i}.png")
        labels = np.array(["dull", "blue"])[y ^ (rng.random(n) < wrong_labels)]
        rows = pd.DataFrame(
            {"image": [f"{i}.png" for i in range(n)], "label": labels, "mark": mark}
        )
        rows.assign(split=np.where(is_test, "test", "train")).to_csv(
            tmp_path / "t.csv", index=False
        )
        return tmp_path / "t.csv"

    return make


ODD_PHRASES = ["=1+1", "<img src=x onerror=alert(1)>"]


@pytest.fixture
def tag_again(siglip, photos, tmp_path):
    """Tag with the real library, and give the command that would write over that."""
    command = ["tag", str(photos(24)), "--text-model", siglip, "--out", str(tmp_path / "tags.csv")]
    assert main([*command, "--attribute", f"odd={','.join(ODD_PHRASES)}"]) == 0
    return [*command, "--attribute", "scene=indoors,outdoors"]


def test_tags_keep_the_rows_order_and_stay_text_in_a_spreadsheet(tag_again, tmp_path):
    written = pd.read_csv(tmp_path / "tags.csv")
    assert list(written["image"]) == [f"{i}.png" for i in range(24)]
    assert set(written["odd"]) <= {"'=1+1", ODD_PHRASES[1]}


def test_tags_page_shows_phrases_as_text_and_fits_a_phone(tag_again, tmp_path, browser_page):
    browser_page.set_viewport_size({"width": 390, "height": 800})
    browser_page.goto((tmp_path / "tags.html").as_uri())
    shown = browser_page.inner_text("body")
    assert all(x in shown for x in (*ODD_PHRASES, "model-labelled", "0.png"))
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not browser_page.faults


def test_another_phrase_embeds_no_image_again(tag_again, monkeypatch):
    monkeypatch.setattr(Embedder, "__call__", None)
    assert main([*tag_again, "--overwrite"]) == 0


def test_tag_replaces_its_output_only_on_request_and_never_anothers_page(tag_again, tmp_path):
    assert main(tag_again) == 2
    (tmp_path / "tags.html").write_text("mine")
    assert main([*tag_again, "--overwrite"]) == 2


def test_the_image_and_phrase_vectors_are_the_librarys(siglip, photos, tmp_path, workspace):
    import transformers

    from gmbm_utils.engine.core.dataset import Files

    photos(2)
    paths, phrases = sorted(tmp_path.glob("*.png")), ["a fox", "lazy dogs"]
    tokens = transformers.AutoTokenizer.from_pretrained(siglip)(
        phrases, padding="max_length", max_length=48
    )
    pixels = torch.tensor(np.array([Image.open(x) for x in paths])).permute(0, 3, 1, 2) / 127.5 - 1
    theirs = transformers.AutoModel.from_pretrained(siglip)(
        torch.tensor(tokens["input_ids"]), pixels
    )
    ours = ImageText(workspace.cache, siglip, "float32")
    assert np.allclose(ours.images(Files(paths, 32)), theirs.image_embeds.detach(), atol=1e-4)
    assert np.allclose(ours.phrases(phrases), theirs.text_embeds.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attribute": "a=indoors"}, "needs from 2 to 100 different phrases"),
        ({"attribute": "a=indoors, Indoors"}, "different phrases"),
        ({"attribute": "a=indoors,"}, "has an empty phrase"),
        ({"attribute": "indoors,outdoors"}, "a name and a phrase for each"),
        (
            {"attribute": "a=fox," + "dog " * 30},
            "too long: it has .* tokens, and the text model reads 48",
        ),
        ({"attribute": "label=indoors,outdoors"}, "'label' in row 2 is 'dull'.*another name"),
        (
            {"attribute": "a=in,out", "text_model": "not/there"},
            "name their folder with `text_model=`",
        ),
    ],
)
def test_a_bad_phrase_gets_a_message(options, message, siglip, photos):
    with pytest.raises(InputError, match=message):
        tag(photos(4), **{"text_model": siglip} | options)


@pytest.mark.parametrize("sample", [1000, 60])
def test_tags_are_right_and_whatever_rests_on_them_says_so(
    sample, reader, photos, backbone, tmp_path
):
    table = tag(
        photos(),
        attribute={"top": ["plain", "red"]},
        out=tmp_path / "tags.csv",
        sample=sample,
        backbone=backbone,
    ).table
    assert ((table["top"] == "red") == (table["mark"] == "1")).mean() > 0.98
    result = audit(table.assign(guess="blue"), "label", "guess", "top")
    assert "'top' are model-labelled" in str(result) and "model-labelled" in result.to_html()
    fit(tmp_path / "tags.csv", bias="top", out=tmp_path / "m", backbone=backbone, method="dfr")
    assert "model-labelled" in (tmp_path / "m/README.md").read_text()
    again = audit(tmp_path / "m/predictions.csv", "label", "prediction", "top")
    assert "model_labelled" in [note.kind for note in again.warnings()]


def test_edited_cells_are_kept_and_move_no_other(reader, photos, tmp_path):
    first = tag(photos(), attribute="foot=dull,blue", out=tmp_path / "a.csv").table
    is_like = (first["mark"] == "1") & (first["foot"] == "dull")
    corrected = first.index[is_like][:8]
    first.loc[corrected, "foot"] = "Blue"
    first.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="a.csv holds cells that `tag` did not write"):
        tag(photos(), attribute="foot=dull,blue", out=tmp_path / "a.csv", overwrite=True)
    second = tag(tmp_path / "a.csv", attribute="foot=dull,blue", out=tmp_path / "b.csv")
    assert "Kept your 8 marks of 'foot'" in str(second)
    assert (second.table["foot"][corrected] == "blue").all()
    assert (second.table["foot"][is_like].drop(corrected) == "dull").all()
    third = tag(tmp_path / "b.csv", attribute="foot=dull,blue")
    assert list(third.table["foot"]) == list(second.table["foot"])
    marks = pd.DataFrame({"image": first["image"][corrected], "attribute": "Foot", "value": "blue"})
    clicked = tag(tmp_path / "t.csv", attribute="foot=dull,blue", marks=marks)
    assert list(clicked.table["foot"]) == list(second.table["foot"])


def test_two_rounds_of_corrections_on_the_page_and_then_a_confirmed_sample(
    reader, photos, tmp_path, browser_page, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(["tag", str(photos()), "--attribute", "top=plain,red", "--out", "tags.csv"]) == 0
    expected = pd.read_csv("tags.csv").set_index("image")["top"]
    browser_page.goto((tmp_path / "tags.html").as_uri())
    assert "Unchecked" in browser_page.inner_text(".answer")

    def save_and_follow_the_page():
        with browser_page.expect_download() as download:
            browser_page.get_by_text("Save marks.csv").click()
        download.value.save_as(tmp_path / "marks.csv")
        assert main(shlex.split(browser_page.inner_text("code:has-text('gmbm tag')"))[1:]) == 0
        browser_page.reload()
        return pd.read_csv("tags.csv").set_index("image")["top"]

    for _ in range(2):
        for picture in browser_page.locator(".review figure").all()[:12]:
            picture.locator("select").select_option(index=1)
            expected[picture.locator("figcaption").inner_text()] = "red"
        assert save_and_follow_the_page().equals(expected)
        assert "percent" not in browser_page.inner_text(".answer")

    browser_page.locator(".checked").check()
    save_and_follow_the_page()
    kinds = pd.read_csv("marks.csv")["kind"].value_counts().to_dict()
    assert kinds == {"correction": 24, "sample": 60}
    assert "By that sample, 0.0 [0.0, " in browser_page.inner_text(".answer")
    assert not browser_page.faults


def test_tag_loses_nothing_that_a_person_wrote(reader, photos, tmp_path):
    options = {"attribute": "foot=dull,blue", "out": tmp_path / "a.csv", "overwrite": True}
    table = tag(photos(40), **options).table
    table.assign(mine=1).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="never replaced"):
        tag(tmp_path / "t.csv", **options)
    with pytest.raises(InputError, match=".csv"):
        tag(tmp_path / "t.csv", **options | {"out": tmp_path / "a.xlsx"})
    table.loc[0, "foot"] = mine = {"dull": "blue", "blue": "dull"}[table["foot"][0]]
    table.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "0.png").write_bytes(b"")
    assert (
        tag(tmp_path / "a.csv", attribute="foot=dull,blue", skip_unreadable=True).table["foot"][0]
        == mine
    )


def test_images_that_are_all_alike_are_not_cut_in_two(reader, photos):
    found = tag(photos(60), attribute="middle=green,grey")
    assert set(found.table["middle"]) == {"grey"} and found.findings[-1].kind == "nearly_all"
    assert "no image clearly shows 'green'" in str(found)


@pytest.fixture
def tower(reader, monkeypatch):
    """An image tower that agrees with the reader's phrases."""

    class Seeing(nn.Module):
        def forward(self, images):
            found = [images[:, 0, :8, :8], images[:, 2, 16:], images[:, 1, 8:16]]
            three = torch.stack([(x.mean((1, 2)) + 0.1) / 2 for x in found], dim=1)
            return nn.functional.pad(three, (0, 13))

    def captions(self, phrases):
        return np.pad(self.phrases(phrases), ((0, 0), (0, 13)))

    monkeypatch.setattr(Tower, "build", lambda *_: Seeing())
    monkeypatch.setattr(ImageText, "captions", captions)


def test_the_classes_names_beat_erm_and_names_that_do_not_fit_are_dropped(tower, photos, tmp_path):
    table, options = photos(400, agreement=1.0), {"overwrite": True, "out": tmp_path / "m"}
    fitted = fit(table, words=True, **options)
    written = pd.read_csv(fitted.folder / "predictions.csv")
    ours, plain = (
        (written[x] == written["label"]).mean() for x in ("prediction", "prediction_erm")
    )
    assert ours > max(0.9, plain + 0.05) and "starts from those phrases" in str(fitted)
    assert "starts from those" in str(fit(table, bias="mark", words=True, **options))
    for bias in (None, "mark"):
        swapped = fit(table, bias=bias, describe={"dull": "blue", "blue": "dull"}, **options)
        assert "was trained without them" in str(swapped)
    with pytest.raises(InputError, match="names 'red', which is no class"):
        fit(table, describe={"red": "a red corner"}, **options)


def test_a_model_of_words_needs_no_text_model(siglip, photos, tmp_path, monkeypatch):
    command = ["fit", str(photos(60)), "--words", "--text-model", siglip]
    assert main([*command, "--out", str(tmp_path / "m")]) == 0
    scored = pd.read_csv(tmp_path / "m/predictions.csv")
    monkeypatch.setattr(ImageText, "__init__", None)
    monkeypatch.setenv("GMBM_HOME", str(tmp_path / "elsewhere"))
    again = predict(tmp_path / "m", [tmp_path / name for name in scored["image"]])
    assert np.allclose(again["probability_blue"], scored["probability_blue"], atol=1e-4)
    assert export_onnx(tmp_path / "m", tmp_path / "m.onnx").exists()


def test_words_name_a_mark_and_set_the_class_itself_aside(reader, photos, backbone, tmp_path):
    table = photos(400, agreement=0.8, wrong_labels=0.1, gap=40)
    options = {"backbone": backbone, "words": True, "overwrite": True, "out": tmp_path / "found"}
    found = discover(table, vocabulary=["a red corner", "a green band"], **options)
    assert [x.title for x in found.shortcuts] == [
        "a red corner, against none",
        "probably the class itself",
    ]
    sides = predict(tmp_path / "found", [tmp_path / f"{i}.png" for i in range(400)])
    assert list(sides["shortcut_1"]) == list(found.attributes["shortcut_1"])
    assert "No phrase of the vocabulary fits it well" in str(
        discover(table, vocabulary=["a green band"], **options)
    )


def test_the_vocabulary_names_no_race_religion_or_illness():
    from gmbm_utils.tools.discover.naming import read_vocabulary

    words = set(" ".join(read_vocabulary(None)).lower().split())
    barred = """asian african caucasian indian skin ethnic muslim jewish christian hijab turban
    church mosque temple sick disease patient hospital wheelchair man woman"""
    assert len(words) > 150 and not words & set(barred.split())


FAULTS = {
    "blurred": lambda x: x.filter(ImageFilter.GaussianBlur(1.5)),
    "dark": lambda x: x.point(lambda level: level // 2),
    "greyscale": lambda x: x.convert("L"),
    "small images": lambda x: x.crop((0, 0, 24, 24)),
    "narrower images": lambda x: x.crop((0, 0, 24, 48)).resize((34, 68), 0),
}


@pytest.mark.parametrize("fault", [*FAULTS, "JPEG files"])
def test_a_measured_property_is_found_and_named(fault, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(160) % 2
    has_it = (rng.random(160) < 0.85) == labels
    for i in range(160):
        image = Image.fromarray(rng.integers(0, rng.integers(200, 256), (48, 48, 3), np.uint8))
        changed = FAULTS.get(fault, lambda x: x)(image) if has_it[i] else image
        changed.save(
            buffer := io.BytesIO(),
            "JPEG" if has_it[i] and fault not in FAULTS else "PNG",
            quality=100,
            subsampling=0,
        )
        (tmp_path / f"{i}.img").write_bytes(buffer.getvalue())
    rows = pd.DataFrame(
        {"image": [str(tmp_path / f"{i}.img") for i in range(160)], "label": labels}
    )
    found = discover(rows, backbone="small")
    assert abs(np.corrcoef(found.attributes["shortcut_1"] == "B", has_it)[0, 1]) > 0.95
    assert fault in found.shortcuts[0].title


def test_unlabelled_loses_nothing_where_clusters_may_be_the_class(skewed, tmp_path):
    table, vectors = skewed(600, agreement=0.5)
    vectors += np.outer(table["y"], np.full(12, 4))
    fitted = fit(table, "image", "y", out=tmp_path / "m", embeddings=vectors)
    assert "about as well as plain ERM" in str(fitted)
    written = pd.read_csv(tmp_path / "m/predictions.csv")
    assert list(written["prediction"]) == list(written["prediction_erm"])
