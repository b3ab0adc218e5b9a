"""The gallery: the findings, then every table and figure behind them."""

import re

from gmbm_utils.study.report.findings import TERMS, findings, in_plain_words
from gmbm_utils.study.report.tables import TABLES, table
from gmbm_utils.study.results import Results

# Each section's words, then its tables by name and its figures by file.
_SECTIONS = {
    "The method and the data": (
        "ABIL trains a backbone beside one encoder per bias, and GSFT then fine-tunes it alone.",
        ["figure_2", "figure_1", "figure_s1a", "1"],
    ),
    "Accuracy on FB-CMNIST": (
        "Every method shares one network and one recipe.",
        ["accuracy_by_q", "3", "searched", "paired_differences", "accuracy_by_cell"],
    ),
    "Photographs": (
        "The first tables fine-tune the backbone, as the paper does. The others keep it frozen.",
        [
            "fair_trial",
            "trial_celeba",
            "trial_pooled",
            "trial_differences",
            "photographs",
            "utkface",
            "celeba_blond",
            "diagnosis",
        ],
    ),
    "Without bias labels": (
        "No bias label is used to train, select or stop.",
        ["unlabelled_digits", "unlabelled_photos", "words"],
    ),
    "The field's own benchmarks": (
        "Other papers report on these. Their figures stand beside ours, and come from other "
        "set-ups.",
        ["published_photos", "field_digits", "blocks"],
    ),
    "After deployment": (
        "The paper suggests online gating in one sentence. This is our reading of it.",
        ["gating"],
    ),
    "Which parts matter": (
        "The paper's ablations, then the readings and controls that it lacks.",
        ["s1", "s3", "s7", "s8", "controls_bars", "controls", "gsft", "recipe"],
    ),
    "Bias amplification": (
        "SBA compares predictions with the test labels, and MABA with the training labels.",
        ["9", "2", "6", "s2", "metrics_under_shift", "sba_variance"],
    ),
    "Inside the features": (
        "What the backbone still knows of the colours, and whether predictions depend on them.",
        ["attention_by_image", "abil_dynamics", "s5", "s6", "leaks", "embedding"],
    ),
    "The paper's CelebA and COCO tasks": (
        "Our samples are too small to separate methods. Figure S1's photographs may not be "
        "redistributed, so that figure is drawn only on your machine.",
        ["4", "5", "7", "8", "s4", "celeba", "tuned_trunk", "s9", "figure_s2", "s10"],
    ),
    "GMBM+, which is ours and not the paper's": (
        "It shares no part with GMBM. On two-colour digits its swap amounts to the recolouring "
        "that other methods are denied, so rivals get colour jitter or the swap too.",
        ["plus", "tmp_mnist_samples", "tmp_mnist", "accuracy_against_cost", "cost"],
    ),
}
_LIMITS = (
    "Waterbirds and UrbanCars have loaders, but we have no copy of either, so they were not run. "
    "Nor was the `paper` profile, or anything on a GPU."
)
CAPTIONS = {
    "figure_1": "Figure 1. GSFT penalises only the part of the gradient along a bias's residual.",
    "figure_2": "Figure 2. The bias encoders serve training alone: inference needs only the image.",
    "figure_s1a": "Figure S1a. Colour gives the digit away in training, but not in testing.",
    "figure_s2": "Figure S2. The random split keeps CelebA's shares; the custom set does not.",
    "accuracy_by_q": "GMBM's lead over ERM with the sampler grows with q, as in the paper.",
    "paired_differences": "The differences behind the verdicts. GMBM's lead over ERM is large, "
    "and its second stage changes little.",
    "accuracy_by_cell": "ERM is right mainly on the diagonal: a digit's training colour.",
    "trial_differences": "The fine-tuned trial, as leads on matched seeds.",
    "photographs": "On a frozen trunk, Auto lifts the worst group far more than GMBM does.",
    "controls_bars": "One change at a time. The recipe matters far more than the penalty's weight.",
    "metrics_under_shift": "Shift alone raises a perfect classifier's MABA, and moves an imperfect "
    "one's SBA too.",
    "sba_variance": "SBA's weight does not equalise the noise: that would be a flat line.",
    "attention_by_image": "The attention adapts to the image, but only mildly around one half.",
    "abil_dynamics": "The cosines stay far from the 0 that Proposition 2 predicts.",
    "embedding": "ERM's features mix the digits, and GMBM's cluster by digit.",
    "tmp_mnist_samples": "In TMP-MNIST, texture, corner mark and position give the digit away.",
    "accuracy_against_cost": "The most accurate methods here are not the dearest.",
}


def _anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def gallery(results: Results) -> str:
    parts = [
        "# Gallery",
        "Every table and figure of *Multi-Attribute Bias Mitigation via Representation Learning*, "
        "measured again, and our own. [The verdicts](full/claims.md) quote each claim, and list "
        "how our set-up differs from the authors'.",
        in_plain_words(results),
        "## Contents",
        "\n".join(f"- [{x}](#{_anchor(x)})" for x in ("Terms", "Findings", *_SECTIONS, "Limits")),
        "## Terms",
        TERMS,
        "## Findings",
        findings(results),
    ]
    for heading, (words, names) in _SECTIONS.items():
        parts += [f"## {heading}", f"{words} [Contents](#contents)"]
        for name in names:
            if name in TABLES:
                parts.append(table(name, results).to_markdown().strip())
            elif (results.folder / f"{name}.png").exists():
                parts.append(f"**{CAPTIONS[name]}**\n\n![{CAPTIONS[name]}](full/{name}.png)")
    parts += ["## Limits", _LIMITS]
    parts.append(
        "`gmbm reproduce --profile full --no-train` writes this page from "
        "[results.csv](full/results.csv). Beside that file, each table is also a `.csv` and a "
        "`.tex` file, and each figure a `.pdf`."
    )
    return "\n\n".join(parts) + "\n"
