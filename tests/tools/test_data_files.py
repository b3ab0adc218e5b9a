"""Tables, images and output folders as users really bring them."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import time
import timeit
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from gmbm_utils import audit, fit, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.core import images
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data import image_paths
from gmbm_utils.tools.data.tables import read_table
from gmbm_utils.tools.model.folder import load_model
from gmbm_utils.tools.output import folder as output_folder

WORDS = [
    "café",
    "Zürich",
    "niño",
    "a, b",
    'say "hi"',
    "two\nlines",
    "x;y",
    "a|b",
    "001",
    "NA",
    "1.50",
    "",
]
ROWS = st.lists(st.lists(st.sampled_from(WORDS), min_size=2, max_size=2), min_size=1, max_size=12)
reusing_folder = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150
)


@reusing_folder
@given(
    rows=ROWS,
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
)
def test_any_dialect_reads_back(tmp_path, rows, delimiter, ending, quoting, encoding):
    rows = [[f"r{i}", *row] for i, row in enumerate(rows)]
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([["id", "y", "a"], *rows])
    (tmp_path / "t.csv").write_bytes(text.getvalue().encode(encoding))
    assert read_table(tmp_path / "t.csv", ["id", "y", "a"]).frame.to_numpy().tolist() == rows


@settings(reusing_folder, max_examples=30)
@given(rows=ROWS, kind=st.sampled_from(["jsonl", "parquet", "xlsx"]))
def test_any_other_format_reads_back(tmp_path, rows, kind):
    frame = pd.DataFrame([[f"r{i}", *row] for i, row in enumerate(rows)], columns=["id", "y", "a"])
    path = tmp_path / f"t.{kind}"
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_parquet if kind == "parquet" else frame.to_excel)(path, index=False)
    assert read_table(path, list(frame)).frame.to_numpy().tolist() == frame.to_numpy().tolist()


def test_the_sheet_that_opens_is_read_and_named(tmp_path):
    book = openpyxl.Workbook()
    for sheet, value in ((book.active, "stale"), (book.create_sheet("Final"), "fresh")):
        sheet.append(["y"])
        sheet.append([value])
    book.active = 1
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", ["y"])
    assert list(table.frame["y"]) == ["fresh"] and "'Final'" in table.notes[0]


@pytest.fixture
def audited(tmp_path):
    """Audit rows of y, p and g, written with spaces between them."""

    def run(rows, header="y,p,g", bias="g", **options):
        (tmp_path / "t.csv").write_text("\n".join([header, *rows.split()]), encoding="utf-8")
        report = audit(tmp_path / "t.csv", "y", "p", bias, **options).to_dict()
        return report | {"notes": " ".join(report["notes"])}

    return run


@pytest.mark.parametrize(
    ("rows", "options", "n", "accuracy", "note"),
    [
        ("a,a,x A,a,x b,b,x", {}, 3, 100, "as_written=['y']"),
        ("a,A,x A,a,x", {"as_written": ["y"]}, 2, 0, ""),
        ("2.1,2.10,x 2.10,2.1,x 4,4,x 4.0,4,x", {}, 4, 50, "kept apart"),
        ("True,1,x False,0,x TRUE,0,x", {}, 3, 200 / 3, "was read as"),
        ("0,0,x 1,1,x 1,0,nan", {"keep_blank": True}, 3, 200 / 3, "1 unknown row"),
        ("0,0,x 1,1,x 1,0,#N/A", {"drop_blank": True}, 2, 100, "as blank"),
        ("0,0,x 1,1,x -1,0,x", {"as_written": "y"}, 3, 200 / 3, ""),
        ("0,0,x 1,1,x nan,0,x", {"drop_blank": True}, 2, 100, "Dropped 1 row "),
        ("0,0,-1 1,1,1 -1.0,0,1", {"missing": ["y=-1"]}, 2, 100, "Dropped 1 row "),
        (",0,x 1,1,x -1,0,x", {"fill": {"y": 0}, "missing": [-1]}, 2, 100, "Filled 1"),
        (
            "0,0,5 1,1,50 1,0,unknown",
            {"bins": {"g": [30]}, "missing": ["unknown"]},
            3,
            200 / 3,
            "1 unknown row",
        ),
    ],
)
def test_odd_values(rows, options, n, accuracy, note, audited):
    report = audited(rows, **options)
    assert (report["n"], report["accuracy"]) == (n, pytest.approx(accuracy)) and note in report[
        "notes"
    ]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (",0,x ,0,x 1,1,x -1,0,x", {"drop_blank": True}, "fill={.y.: 0}"),
        ('a,a,x b,a," a,b,z a,a," b,b,x', {}, "lines that look like rows"),
        ("a,A,x A,a,x", {}, "as_written="),
        ("0,0,x 1,1,x -1,0,x", {}, "missing="),
        ("a,a,x b,b,x nan,b,x", {}, "'y' is blank in row 4"),
        ("a,a,x b,b,x #N/A,b,x", {}, "'y' is blank in row 4"),
        ("a,a,x b,b,x a;b,b,x", {}, "separator="),
        ("0,0,950 1,1,1.200", {"bins": {"g": [1000]}}, "1.200, which is ambiguous"),
        ("0,0,5 1,1,unknown", {"bins": {"g": 2}}, "missing="),
        ("0,0,5 1,1,5", {"bins": {"g": 2}}, "one value"),
    ],
)
def test_ambiguous_values_get_a_message(rows, options, message, audited):
    with pytest.raises(InputError, match=message):
        audited(rows, **options)


def test_values_that_look_like_one_number_are_two(audited):
    assert set(audited("0,0,1.1 1,1,1.10")["attributes"]["g"]["values"]) == {"1.1", "1.10"}


def test_bins_over_ties_and_dates_are_distinct(audited):
    ties = audited("0,0,0 " * 9 + "0,1,7", bins={"g": 4})
    assert list(ties["attributes"]["g"]["values"]) == ["under 7", "7 and over"]
    dates = audited("0,0,20240101 0,0,20240102 0,0,20240103", bins={"g": [20240102, 20240103]})
    assert "20240102 to under 20240103" in dates["attributes"]["g"]["values"]


def test_a_blank_attribute_leaves_the_others_their_rows(audited):
    report = audited("0,0,a,x 0,1,a, 1,1,b,x 1,1,b,", "y,p,g,h", ["g", "h"], keep_blank=True)
    assert [report["attributes"][name]["worst_group"] for name in "gh"] == [50, 100]


@pytest.mark.parametrize("twice", ["--label q", "--train a --train b", "--bin g=2 --bin g=3"])
def test_an_option_given_twice_is_refused(twice, capsys):
    try:
        status = main(f"audit t.csv --label y --prediction p --bias g {twice}".split())
    except SystemExit as exit:
        status = exit.code
    assert status == 2 and "given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("10,000,000 lines", "y,p,g\n" + "\n" * 10_000_001),
        ("20,000 columns", "y,p,g" + ",x" * 20_000),
        ("1,000,000 characters", "y,p,g\n0,0," + "x" * 1_000_001),
        ("100,000 different values", "y,p,g\n" + "".join(f"0,0,v{i}\n" for i in range(100_001))),
    ],
    ids=lambda text: text[:20],
)
def test_input_past_a_limit_is_refused_under_a_cap(limit, text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    code = (
        "import resource, sys; from gmbm_utils.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (20, 20))\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)); sys.exit(main())"
    )
    arguments = "audit t.csv --label y --prediction p --bias g".split()
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and f"limit of {limit}" in done.stderr


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_a_small_table_needs_little_memory(name, tmp_path):
    pd.DataFrame({"y": ["a", "b"]}).to_csv(tmp_path / name, index=False)
    tracemalloc.start()
    try:
        assert len(read_table(tmp_path / name, ["y"]).frame) == 2
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_multi_line_cells_take_linear_time(tmp_path):
    def seconds(rows):
        def read():
            assert len(read_table(tmp_path / "t.csv", ["y"]).frame) == rows

        (tmp_path / "t.csv").write_text("y,note\n" + 'a,"one\ntwo"\n' * rows)
        # timeit stops the garbage collector, one pass of which can take longer than the read.
        return min(timeit.repeat(read, timer=time.process_time, number=1, repeat=3))

    assert seconds(100_000) < 30 * seconds(10_000)


def test_a_closed_pipe_or_an_ascii_console_is_no_error(tmp_path):
    (tmp_path / "t.csv").write_text("y,p,g\né,é,猫\nb,é,x\n", encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "gmbm_utils",
        *"audit t.csv --label y --prediction p --bias g".split(),
    ]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"\\u732b" in subprocess.check_output(command, cwd=tmp_path, env=environment)
    process = subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


def checks(table, bias="mark", **options):
    return "\n".join(
        fit(table, "file", "y", bias, backbone="small", check_only=True, **options).checks
    )


@pytest.mark.parametrize(("dtype", "top"), [("float32", 0.4), ("uint16", 4000), ("int32", -1e6)])
def test_deep_images_keep_their_contrast_on_one_stored_scale(dtype, top, pictures, tmp_path):
    table = pictures(suffix="tif")
    for i, path in enumerate(sorted(tmp_path.glob("*.tif"))):
        ramp = np.linspace(0, top * (1 if i == 0 else 0.5 - i / 1000), 28 * 28).reshape(28, 28)
        Image.fromarray(ramp.astype(dtype)).save(path)
    fit(
        table,
        "file",
        "y",
        "mark",
        tmp_path / "m",
        backbone="small",
        size=28,
        epochs=1,
        method="erm",
    )
    model = load_model(tmp_path / "m")
    read = [model.preprocess(Image.open(tmp_path / name)) for name in ("p000.tif", "p001.tif")]
    assert [round(255 * float(x.max() - x.min())) for x in read] == [255, 127]
    with pytest.raises(InputError, match="no scale for them is known"):
        images.read_image(tmp_path / "p000.tif", 28)


def test_an_image_past_the_limit_is_refused_with_the_limit(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "big.png")
    with pytest.raises(InputError, match="too large: the limit is 178,956,970 pixels"):
        next(images.read_chunks([tmp_path / "big.png"], 28))


def test_files_are_found_however_their_rows_name_them(tmp_path):
    names = [
        "one/a.jpg",
        "two/b.PNG",
        f"two/{unicodedata.normalize('NFD', 'é')} x.jpg",
        "one/same.jpg",
        "two/same.jpg",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def found(texts, *search):
        paths = image_paths.locate(pd.Series(texts), tmp_path, [tmp_path / s for s in search])
        return [path.relative_to(tmp_path).as_posix() for path in paths]

    assert found(["one/a", "TWO\\b.png", "two/é x.jpg"]) == names[:3]
    assert (
        found(["a", "/srv/upload/b.png", "%C3%A9%20x.jpg", "C:\\x\\one\\same.jpg"], ".")
        == names[:4]
    )
    assert found(["three/a.jpg"]) == ["three/a.jpg"]  # and never a namesake
    with pytest.raises(InputError, match="More than one file fits"):
        found(["same.jpg"], "one", "two")


def test_missing_images_offer_a_folder_or_are_skipped(pictures, tmp_path):
    table = pictures()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "p000.png").rename(tmp_path / "elsewhere/p000.png")
    with pytest.raises(InputError, match="name that folder with `images=`"):
        checks(table)
    assert "18 training and 6 test" in checks(table, images=tmp_path / "elsewhere")
    assert "Skipped 1 unreadable" in checks(table, skip_unreadable=True)


def test_folders_by_class_need_no_table(pictures, tmp_path):
    pictures()
    for i, path in enumerate(sorted(tmp_path.glob("*.png"))):
        (folder := tmp_path / "pics" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    assert "18 training and 6 test images, in 2 classes" in checks(tmp_path / "pics", None)
    with pytest.raises(InputError, match="a table is needed"):
        checks(tmp_path / "pics")


def test_a_picture_saved_again_is_a_leak(pictures, tmp_path):
    frame = pd.read_csv(table := pictures()).assign(part=["train"] * 18 + ["test"] * 6)
    smooth = Image.open(tmp_path / "p000.png").resize((5, 5)).resize((200, 200))
    smooth.save(tmp_path / "p000.png")
    smooth.save(tmp_path / "p020.png", "JPEG", quality=90)
    Image.open(tmp_path / "p001.png").save(tmp_path / "p021.png", "BMP")
    frame.to_csv(table, index=False)
    assert (
        "Left 2 rows out of training for having the same picture as a test row (rows 2, 3)"
        in checks(table, split="part")
    )


def test_blank_subjects_and_boolean_splits(pictures):
    frame = pd.read_csv(table := pictures())
    frame.assign(who=["p", "p"] + [""] * 22, is_train=[True, False] * 12).to_csv(table, index=False)
    assert (
        "out of" not in (report := checks(table, subject="who", split="none"))
        and "18 training" in report
    )
    with pytest.raises(InputError, match="Which is training"):
        checks(table)


def test_predict_takes_every_format_and_counts_the_rest(tmp_path, caplog):
    for name in ("a.jfif", "b.jp2", "c.webp", "d.tga"):
        Image.new("RGB", (32, 32)).save(tmp_path / name)
    shutil.copy(tmp_path / "a.jfif", tmp_path / "no-suffix")
    (tmp_path / "e.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert len(predict(Path(__file__).parents[1] / "released" / "model", tmp_path)) == 5
    assert "Left out 1 file:" in caplog.text and "HEIC is not supported" in caplog.text


@pytest.fixture
def fit_into(skewed, tmp_path):
    table, vectors = skewed(90)

    def run(seed=0, **options):
        options = {"embeddings": vectors, "method": "erm", "epochs": 1, "overwrite": True} | options
        return fit(table, "image", "y", "a", tmp_path / "m", seed=seed, **options)

    run.predictions = lambda: predict(tmp_path / "m", vectors).to_numpy().tolist()
    return run


@pytest.mark.parametrize("name", ["README.md", "config.json", "predictions.csv"])
@pytest.mark.parametrize("fitted_before", [False, True])
def test_a_users_file_is_never_replaced(name, fitted_before, fit_into, tmp_path):
    fit_into() if fitted_before else (tmp_path / "m").mkdir()
    (tmp_path / "m" / name).write_text("mine")
    with pytest.raises(InputError, match="never replaced"):
        fit_into()
    assert (tmp_path / "m" / name).read_text() == "mine"


def test_an_input_is_never_the_output(tmp_path):
    (table := tmp_path / "t.csv").write_text("y,p,g\n0,0,0\n")
    options = "--label y --prediction p --bias g --overwrite --html".split()
    assert main(["audit", str(table), *options, str(table)]) == 2
    assert table.read_text() == "y,p,g\n0,0,0\n"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_changed_bit_in_a_model_is_refused(name, fit_into, tmp_path):
    fit_into()
    content = bytearray((tmp_path / "m" / name).read_bytes())
    content[-9 if name != "config.json" else content.index(b'"std": [') + 13] ^= 1
    (tmp_path / "m" / name).write_bytes(content)
    with pytest.raises(InputError, match="fails its checksum"):
        fit_into.predictions()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_at_any_rename_a_folder_holds_the_old_model_or_the_new(fit_into, tmp_path):
    fit_into(seed=1)
    new = fit_into.predictions()
    fresh = shutil.copytree(
        tmp_path / "m", tmp_path / "fresh", ignore=lambda *_: ["checksums.json"]
    )
    seen, statuses = [], []
    for last in range(11):
        fit_into(seed=0)  # whatever the last kill left, the command works
        old = fit_into.predictions()
        if not (child := os.fork()):
            countdown = iter(range(last))

            def dying(move, countdown=countdown):
                return lambda *paths: (
                    move(*paths) if next(countdown, None) is not None else os._exit(9)
                )

            try:
                Path.rename, Path.replace = dying(Path.rename), dying(Path.replace)
                with output_folder.writing(tmp_path / "m", True) as incoming:
                    shutil.copytree(fresh, incoming, dirs_exist_ok=True)
            finally:
                os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        seen.append([old, new].index(fit_into.predictions()))
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)
    assert statuses[:7] == [9] * 7 and statuses[-1] == 0


def test_a_collapse_is_shown_on_screen_in_the_page_and_in_the_card(skewed, tmp_path):
    table, vectors = skewed(90)
    fitted = fit(
        table,
        "image",
        "y",
        "a",
        tmp_path / "m",
        embeddings=0 * vectors,
        method="erm",
        epochs=1,
        split="split",
    )
    texts = [
        str(fitted),
        *((tmp_path / "m" / n).read_text("utf-8") for n in ("README.md", "report.html")),
    ]
    assert all("only ever predicts" in text for text in texts)
    assert json.loads((tmp_path / "m/metrics.json").read_text())["worst_group"] == 0


def test_an_installed_copy_caches_in_the_platforms_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GMBM_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("gmbm_utils.engine.core.workspace._CHECKOUT", tmp_path / "site-packages")
    assert Workspace.locate().store == tmp_path / "cache/gmbm" or sys.platform != "linux"
