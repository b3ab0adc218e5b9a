"""The gallery: every table and figure of the paper, then our additions."""

import re
from dataclasses import replace
from pathlib import Path

from gmbm_utils.engine.core.table import markdown
from gmbm_utils.study.report.grid import DATASET_TITLES, SHARED_NOTES, provenance, seeds_note
from gmbm_utils.study.report.tables import TABLES, table
from gmbm_utils.study.report.trial import CAUTIONS
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS
from gmbm_utils.study.results import Results

_SIGNATURE = "`gmbm reproduce --profile full --no-train` writes this page"
# Each section's words, the tables and figures that it shows, and those that it links to.
_OF_THE_PAPER = {
    "The method and the data": (
        "ABIL trains a backbone beside one encoder per bias, and GSFT then fine-tunes it alone. "
        "Figure S1's photographs may not be redistributed, so it is drawn only on your machine.",
        ["figure_1", "figure_2", "figure_s1a", "1"],
        [],
    ),
    "Accuracy": (
        "On photographs, every layer of a ResNet-18 learns.",
        ["leads", "3", "accuracy_by_q", "4", "5"],
        [],
    ),
    "Bias amplification": (
        "SBA compares predictions with the test labels, and MABA with the training labels.",
        ["9", "2", "6", "7", "8", "s2", "s9", "figure_s2", "s10"],
        [],
    ),
    "Which parts matter": (
        "The paper's ablations. Its two long sweeps are links.",
        ["s1", "s3", "s4"],
        ["s7", "s8"],
    ),
    "Inside the features": ("What the first stage does to the features.", ["s5", "s6"], []),
}
_OURS = {
    "The authors' digit experiment": (
        "Their released recipe, on their network and on ours.",
        ["release", "release_seeds", "release_curves"],
        ["release_encoders"],
    ),
    "What makes it work": (
        "The attention among many shortcuts, and why the penalty does nothing.",
        ["many_shortcuts", "shortcuts_and_weights", "penalty_by_epoch"],
        ["wedge_samples", "partly_labelled", "penalty_controls"],
    ),
    "Controls on photographs": (
        "Logit adjustment, other encoders, other test images and other faces.",
        ["trial_celeba", "trial_coco"],
        ["trial_leads", "fair_trial", "trial_differences"],
    ),
    "Controls on digits": (
        "The readings and controls that the paper lacks.",
        ["paired_differences", "controls_bars", "recipe"],
        [
            "searched", "controls", "gsft", "leaks", "accuracy_by_cell", "attention_by_image",
            "abil_dynamics", "embedding", "metrics_under_shift", "sba_variance",
        ],
    ),
    "A frozen backbone, with bias labels and without": (
        "`fit` uses Auto if it has bias labels, and Unlabelled if it has none.",
        ["photographs", "waterbirds"],
        [
            "utkface", "celeba_blond", "diagnosis", "unlabelled_photos", "unlabelled_digits",
            "words", "published_photos",
        ],
    ),
    "Beyond the paper": (
        "GMBM+ is ours, and shares no part with GMBM. Online gating is our reading of one sentence "
        "of the paper. UrbanCars has a loader, but was not run.",
        [],
        [
            "plus", "tmp_mnist", "tmp_mnist_samples", "field_digits", "blocks", "gating", "cost",
            "accuracy_against_cost",
        ],
    ),
}  # fmt: skip
CAPTIONS = {
    "figure_1": "Figure 1. GSFT penalises only the part of the gradient along a bias's residual.",
    "figure_2": "Figure 2. The bias encoders serve training alone: inference needs only the image.",
    "figure_s1a": "Figure S1a. Colour gives the digit away in training, but not in testing.",
    "figure_s2": "Figure S2. The random split keeps CelebA's shares; the custom set does not.",
    "accuracy_by_q": "GMBM's lead over ERM with the sampler grows with q, as in the paper.",
    "paired_differences": "The differences behind the verdicts. GMBM's lead over ERM is large, "
    "and its second stage changes little.",
    "accuracy_by_cell": "ERM is right mainly on the diagonal: a digit's training colour.",
    "trial_differences": "On other faces too, GMBM beats ERM, and cannot be told from BAdd.",
    "leads": "GMBM's leads on the paper's three datasets, beside the published ones.",
    "shortcuts_and_weights": "The attention stays nearly flat, and gains nothing on a mean.",
    "penalty_by_epoch": "The paper's penalty falls even when it has no weight.",
    "wedge_samples": "Six wedges of colour give the digit away, each to its own degree.",
    "photographs": "On a frozen trunk, Auto lifts the worst group far more than GMBM does.",
    "controls_bars": "One change at a time. The recipe matters far more than the penalty's weight.",
    "metrics_under_shift": "Shift alone raises a perfect classifier's MABA, and moves an imperfect "
    "one's SBA too.",
    "sba_variance": "SBA's weight does not equalise the noise: that would be a flat line.",
    "attention_by_image": "The attention adapts to the image, but only mildly around one half.",
    "abil_dynamics": "The cosines stay far from the 0 that Proposition 2 predicts.",
    "release_curves": "The released recipe, epoch by epoch, on validation digits.",
    "embedding": "ERM's features mix the digits, and GMBM's cluster by digit.",
    "tmp_mnist_samples": "In TMP-MNIST, texture, corner mark and position give the digit away.",
    "accuracy_against_cost": "The most accurate methods here are not the dearest.",
}


def _anchor(heading: str) -> str:
    """Make a heading's anchor, as GitHub does."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def first_sentence(caption: str) -> str:
    """Cut a caption to its title, which may follow the paper's number for the table."""
    title = re.match(r"(Table \w+\. )?.+?\.(?=[ *]|$)", caption, re.M)
    assert title
    return title[0]


def downloads(name: str) -> str:
    """Link to the other files of a table or a figure."""
    stem, kinds = (f"table_{name}", ("csv", "tex")) if name in TABLES else (name, ("pdf",))
    return ", ".join(f"[{kind.upper()}](full/{stem}.{kind})" for kind in kinds)


def _link(name: str, results: Results) -> str:
    if name not in TABLES:
        return f"- [{CAPTIONS[name]}](full/{name}.png) {downloads(name)}"
    return f"- [{first_sentence(table(name, results).caption)}](full/table_{name}.md)"


def is_ours(page: Path) -> bool:
    return _SIGNATURE.encode() in page.read_bytes()


def gallery(results: Results) -> str:
    sections = {"The paper's tables and figures": _OF_THE_PAPER, "Our additions": _OURS}
    shared = [seeds_note(results, list(range(FEWEST_SEEDS))), *SHARED_NOTES, *CAUTIONS.values()]
    sizes = [provenance(results, dataset) for dataset in DATASET_TITLES]
    said = set()

    def shown(name: str) -> str:
        if name not in TABLES:
            return f"**{CAPTIONS[name]}** {downloads(name)}\n\n![{CAPTIONS[name]}](full/{name}.png)"
        whole = table(name, results)
        notes = " ".join(whole.notes)
        for note in (*shared, *sizes):
            if note in notes:
                said.add(note)
                notes = notes.replace(note, "")
        page = replace(whole, notes=(" ".join(notes.split()),)).to_markdown().strip()
        return page + ("\n\n" if page.endswith("|") else " ") + downloads(name)

    body, contents = [], []
    for part, each in sections.items():
        body.append(f"## {part}")
        contents.append(f"- {part}: {', '.join(f'[{x}](#{_anchor(x)})' for x in each)}.")
        for heading, (words, names, linked) in each.items():
            body += [f"### {heading}", words, *map(shown, names)]
            body += ["\n".join(_link(name, results) for name in linked)] if linked else []
    parts = [
        "# Gallery",
        "Every table and figure of *Multi-Attribute Bias Mitigation via Representation Learning*, "
        "measured again, and then our additions. [The report](../docs/report.md) says what they "
        "show and explains the terms. [The verdicts](full/claims.md) judge each claim.",
        "\n".join(contents),
        "## Notes for every table",
        "These hold unless a table says otherwise. " + " ".join(x for x in shared if x in said),
        "\n".join(f"- {markdown(x)}" for x in sizes if x in said),
        *body,
        f"{_SIGNATURE} from [results.csv](full/results.csv).",
    ]
    return "\n\n".join(parts) + "\n"
