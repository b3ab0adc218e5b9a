"""Write a profile's folder: every table, figure and verdict, and the gallery."""

from collections.abc import Iterator

from gmbm_utils.core.console import PREFIX
from gmbm_utils.core.files import write_text
from gmbm_utils.paper import variants
from gmbm_utils.paper.plan import HARDEST_Q, PHOTOS
from gmbm_utils.paper.results import Key, Results
from gmbm_utils.paper.study import Study
from gmbm_utils.report import diagrams, result_plots, run_plots, samples
from gmbm_utils.report.claims import claims_page
from gmbm_utils.report.grid import DATASET_TITLES, cell
from gmbm_utils.report.style import Plot
from gmbm_utils.report.tables import TABLES, table

# The gallery: each section's words, then its tables by name and its figures by file.
_GALLERY = {
    "The method": (
        "ABIL trains a backbone beside one encoder per bias, and GSFT then fine-tunes it alone. "
        "On FB-CMNIST, each digit has its own two colours in a share q of the training images.",
        "figure_2 figure_1 figure_s1a 1",
    ),
    "Accuracy on FB-CMNIST": (
        "Every method shares one network and one recipe. The diagonal of each heat map holds the "
        "digits that have their training colour.",
        "accuracy_by_q 3 accuracy_by_cell",
    ),
    "Which parts matter": (
        "The paper's ablations, then the controls that it lacks.",
        "s1 s3 s7 s8 controls_bars controls",
    ),
    "Bias amplification": (
        "SBA compares predictions with the test labels. MABA compares them with the training "
        "labels, so it also reacts to a shift that no model can help.",
        "9 2 6 s2 metrics_under_shift sba_variance",
    ),
    "Inside the features": (
        "What the backbone still knows of the colours, and whether predictions depend on them.",
        "abil_dynamics s5 s6 leaks embedding",
    ),
    "CelebA and COCO": (
        "Each table's note says how many images were used. Figure S1's photographs may not be "
        "redistributed, so that figure is drawn only on your machine.",
        "4 5 7 8 s4 tuned_trunk s9 figure_s2 s10",
    ),
    "GMBM+, which is ours and not the paper's": (
        "[docs/methods.md](../docs/methods.md) describes the method and the second benchmark.",
        "accuracy_against_cost plus tmp_mnist_samples tmp_mnist",
    ),
}


def _figures(study: Study, results: Results) -> Iterator[tuple[str, Plot]]:
    yield "figure_1", diagrams.suppression_geometry()
    yield "figure_2", diagrams.pipeline()
    yield "figure_s2", result_plots.attribute_shift(results)
    yield "accuracy_by_q", result_plots.accuracy_by_q(results)
    yield (
        "controls_bars",
        result_plots.method_bars(results, ["erm", "abil", "gmbm", *variants.CONTROLS]),
    )
    yield "accuracy_against_cost", result_plots.accuracy_against_cost(results)
    yield "metrics_under_shift", result_plots.metrics_under_shift()
    yield "sba_variance", result_plots.gap_variance()
    note = result_plots.source_note(results, "q = 0.99, seed 0.")
    history = results.history(Key("fb-cmnist", HARDEST_Q, "abil", 0))
    if history is not None:
        yield "abil_dynamics", run_plots.abil_dynamics(history, ("background", "foreground"), note)

    # The rest need this machine's runs and data. Without them, the stored files stay as they are.
    found = {variants.title(name): study.cached_run(name) for name in ("erm", "gmbm", "gmbm-plus")}
    runs = {title: run for title, run in found.items() if run}
    if not runs:
        return
    photos = {
        DATASET_TITLES[name]: None if study.lacks(name) else study.dataset(name) for name in PHOTOS
    }
    yield "figure_s1", samples.all_datasets(study.dataset(), photos)
    yield "figure_s1a", samples.class_grid(study.dataset())
    yield "tmp_mnist_samples", samples.class_grid(study.dataset("tmp-mnist"))
    if len(runs) == len(found) or not (study.folder / "embedding.png").exists():
        yield "accuracy_by_cell", run_plots.accuracy_by_cell(runs, note)
        yield "embedding", run_plots.embedding(runs, note=f"{note} t-SNE of 1,000 test features.")


def _gallery(results: Results) -> str:
    parts = [
        "# Gallery",
        "Every table and figure of *Multi-Attribute Bias Mitigation via Representation Learning*, "
        "measured again, with the published value beside each of ours. **[The verdict on each "
        "claim](full/claims.md)** is computed from the same results, and says where our setup "
        "differs from the authors'.",
        "`gmbm reproduce --profile full --no-train` writes this page from "
        "[full/results.csv](full/results.csv). In [full/](full/), each table is also a `.csv` and "
        "a `.tex` file, and each figure a `.pdf`.",
    ]
    for heading, (words, names) in _GALLERY.items():
        parts += [f"## {heading}", words]
        for name in names.split():
            if name in TABLES:
                parts.append(table(name, results).to_markdown().strip())
            elif (results.folder / f"{name}.png").exists():
                title = (
                    name.replace("_", " ").capitalize().replace(" s1", " S1").replace(" s2", " S2")
                )
                heading = f"**{title}.**\n\n" if name.startswith("figure") else ""
                parts.append(f"{heading}![{title}](full/{name}.png)")
    return "\n\n".join(parts) + "\n"


def render(study: Study) -> None:
    """Draw everything from the stored results. Cells without a result read "not run"."""
    results = study.results
    for name in TABLES:
        table(name, results).save(study.folder / f"table_{name}")
    write_text(study.folder / "claims.md", claims_page(results))
    for name, figure in _figures(study, results):
        figure.save(study.folder / name)
    if study.profile.name == "full":
        write_text(study.workspace.figures / "README.md", _gallery(results))


def announce(study: Study, *methods: str) -> None:
    """Show some methods' unbiased accuracy at q = 0.99, in a line that `run_all.sh` passes on."""
    results = study.results
    for method in methods:
        score = cell(results, "fb-cmnist", HARDEST_Q, method, "unbiased")
        print(f"{PREFIX}Unbiased accuracy of {variants.title(method)} at q = 0.99: {score}")


def closing_words(study: Study) -> str:
    """The headline table, and where the rest is."""
    return f"{table('headline', study.results)}\n\nTables, figures and claims.md: {study.folder}"
