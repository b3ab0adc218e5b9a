"""Every note on a user's table, images and split. Each function is one kind of note."""

from collections.abc import Sequence

import numpy as np

from gmbm_utils.core.images import listed
from gmbm_utils.core.words import Level, counted, option, quoted, short, some, worded
from gmbm_utils.metrics import TINY_GROUP

note = worded(Level.NOTE)
warning = worded(Level.WARNING)


# Options


@warning
def unused_option(name: str, why: str, value: object = None) -> str:
    return f"{option(name, value)} has no effect {why}."


# Files


@note
def sheet_read(title: str, sheets: int) -> str:
    return f"Read the sheet {quoted(title)} of {sheets}."


@note
def encoding_assumed(encoding: str) -> str:
    return (
        f"The file is not UTF-8, and was read as {encoding}. If its letters look wrong, name its "
        f"code page with {option('encoding')}."
    )


@warning
def cell_like_rows(row: int, lines: int) -> str:
    return (
        f"a cell in row {row} spans {lines} lines that look like rows. If they are rows, remove "
        "its stray quotation marks."
    )


@note
def column_taken(found: str, wanted: str) -> str:
    return f"Took the column {quoted(found)} as {quoted(wanted)}."


@note
def row_names() -> str:
    return "Each row has one cell more than the header, so the first was taken for its name."


@note
def header_repeated(rows: Sequence[int]) -> str:
    return f"Skipped the repeated header in row {some(rows)}."


@note
def spaces_removed(column: str, values: int) -> str:
    return f"Removed stray spaces around {values} values of {quoted(column)}."


@note
def column_guessed(column: str, role: str) -> str:
    return f"Took the column {quoted(column)} for {option(role)}."


@note
def column_renamed(old: str, new: str) -> str:
    return f"Your column {quoted(old)} is kept as {quoted(new)}."


# Blanks


@note
def blank_rows_dropped(rows: int) -> str:
    return f"Dropped {rows:,} rows with a blank cell."


@note
def filled(column: str, rows: int, value: object) -> str:
    return f"Filled {rows:,} blank cells of {quoted(column)} with {quoted(value)}."


@note
def missing_rows_dropped(column: str, rows: int) -> str:
    return f"Dropped {rows:,} rows whose {quoted(column)} is missing."


@note
def attribute_unknown(column: str, rows: int) -> str:
    return f"{quoted(column)} is unknown on {rows:,} rows, which its groups leave out."


@note
def taken_as_blank(column: str, text: str, rows: int) -> str:
    return f"Took {quoted(text)} in {quoted(column)} as blank ({rows:,} rows)."


@warning
def looks_missing(column: str, text: str, rows: int) -> str:
    return (
        f"{quoted(text)} in {quoted(column)} ({counted(rows, 'row')}) looks like a missing value, "
        "but is used as written. If it means unknown, pass "
        f"{option('missing', [f'{column}={text}'])}."
    )


@warning
def missing_not_found(entry: object, columns: Sequence[str]) -> str:
    return f"{option('missing', [entry])} has no effect: it is in none of {some(columns, 10)}."


@warning
def missing_not_applied(entry: object, column: str) -> str:
    return (
        f"{option('missing', [entry])} does not act on {quoted(column)}, which has that value too. "
        f"If it should, add {option('missing', [f'{column}={entry}'])}."
    )


# Values


@note
def merged(column: str, spellings: Sequence[Sequence[str]]) -> str:
    return f"Merged in {quoted(column)}: {some(' = '.join(map(repr, x)) for x in spellings)}."


@warning
def nearly_equal(column: str, one: str, other: str) -> str:
    return f"{quoted(column)} has both {quoted(one)} and {quoted(other)}, which are kept apart."


@note
def codings_united(column: str, changes: Sequence[tuple[str, str]]) -> str:
    read = " and ".join(f"{old} was read as {new}" for old, new in changes)
    return f"{quoted(column)} writes its two values in more than one way; {read}."


@warning
def codes_kept_apart(column: str, codes: Sequence[str]) -> str:
    return f"{quoted(column)} has {some(codes)}, which are kept apart as codes."


@warning
def may_differ(column: str, spellings: Sequence[str]) -> str:
    return (
        f"{quoted(column)} has {some(spellings)}, each taken as one value. If they differ, pass "
        f"{option('as_written', [column])}."
    )


@warning
def cells_like_lists(column: str, example: str, separator: str) -> str:
    return (
        f"cells of {quoted(column)}, such as {quoted(example)}, look like lists of labels, but "
        f"each is taken as one class. With {option('separator', separator)}, an audit scores each "
        "label by itself."
    )


@note
def labels_scored_apart(labels: int, rows: int) -> str:
    return (
        f"Each of {labels:,} labels is scored as present or absent in each of {rows:,} rows. Every "
        "count of rows is a count of those answers."
    )


@warning
def third_class(column: str) -> str:
    return (
        f"{quoted(column)} has -1 beside 0 and 1, and it trains as a third class. If it means "
        f"uncertain, pass {option('missing', [-1])}."
    )


@warning
def stray_classes(column: str, classes: Sequence[str]) -> str:
    return (
        f"{quoted(column)} has classes with hardly any rows: {some(map(quoted, classes))}. If they "
        f"are strays, name them with {option('missing')}."
    )


# Predictions


@note
def ids_matched_as_files(rows: int) -> str:
    return (
        f"{counted(rows, 'id')} matched as file names do, whatever the folder, suffix or letter "
        "case."
    )


@warning
def ids_unmatched(table: str, other: str, ids: Sequence[str]) -> str:
    return (
        f"{len(ids):,} rows of {table} have no match in {other}, and are not scored: "
        f"{some(ids, 10)}."
    )


@warning
def never_labels(column: str, values: Sequence[str]) -> str:
    return f"{quoted(column)} predicts values that are never labels: {some(values, 4)}."


@warning
def uncertain_never_predicted(column: str) -> str:
    return (
        f"{quoted(column)} never predicts the label -1. If that means uncertain, pass "
        f"{option('missing', [-1])} to drop those rows."
    )


@note
def one_against_rest(positive: str) -> str:
    return f"The scores are judged as {quoted(positive)} against all other classes together."


@note
def threshold_used(threshold: float, positive: str) -> str:
    return f"A score of {threshold:g} or more predicts {quoted(positive)}."


@warning
def threshold_chosen_here(model: str, threshold: float, rate: str, share: float) -> str:
    return (
        f"the threshold of {quoted(model)}, {threshold:g}, was chosen for a {rate} of "
        f"{100 * share:g}% on the same rows that are scored. New rows will give somewhat less or "
        "more, so confirm it on others."
    )


# Images


@note
def files_left_out(reasons: Sequence[str]) -> str:
    return f"Left out {len(reasons):,} files:{listed(reasons)}"


@warning
def unsorted_left_out(folder: str, images: int) -> str:
    return f"left out {counted(images, 'image')} in {quoted(folder)}, not sorted by class."


@note
def unreadable_skipped(faults: Sequence[str]) -> str:
    return f"Skipped {len(faults):,} unreadable images:{listed(faults)}"


@note
def deep_scale(images: int, black: float, white: float) -> str:
    return (
        f"{images:,} images have over 8 bits: {black:g} is black and {white:g} white, here and in "
        "the model."
    )


@warning
def faint_images(images: int, levels: int) -> str:
    return (
        f"on that scale, {images:,} images keep under {levels} grey levels. Bring all to one "
        "range, or save them with 8 bits."
    )


@warning
def deep_colour(files: Sequence[str]) -> str:
    return (
        f"{counted(len(files), 'image')} ({some(files, 2)}) with 16-bit colour: only the top 8 "
        "bits are read. If the values fill less than that range, as 12-bit ones do, the contrast "
        "is lost. Scale them and save them with 8 bits."
    )


@warning
def several_pages(files: Sequence[str]) -> str:
    return (
        f"{counted(len(files), 'file')} ({some(files, 2)}) with several pages or frames: only the "
        "first is read. If the others matter, save each file as one picture."
    )


@warning
def picture_with_two_labels(pictures: int, rows: Sequence[str]) -> str:
    return (
        f"the same picture stands under different labels, {counted(pictures, 'time')}: rows "
        f"{some(rows, 10)}. Correct or remove them."
    )


# Splits


@note
def validation_scored(column: str) -> str:
    return (
        f"{quoted(column)} has no test rows, so its validation rows are scored, and not chosen on."
    )


@note
def held_out(by: str, seed: int, links: Sequence[str]) -> str:
    return (
        f"Held out a quarter of each {by} with seed {seed}, keeping together rows with "
        f"{' or '.join(links)}."
    )


@note
def validation_unused(rows: int) -> str:
    return f"{rows:,} validation rows are not used by this method."


@warning
def classes_without_training(classes: Sequence[str], rows: int) -> str:
    return (
        f"left out {counted(rows, 'row')} of {some(map(quoted, classes))}: a class with no "
        "training "
        "row cannot be learnt."
    )


@warning
def leak(link: str, rows: Sequence[int]) -> str:
    return (
        f"a leak. {len(rows):,} test images have {link} as a training image (rows "
        f"{some(rows, 10)}), so the scores will be too high."
    )


@note
def sizes(train: int, test: int, classes: int) -> str:
    return f"{train:,} training and {test:,} test images, in {classes} classes."


@note
def learnt_from_training(train: int, others: int) -> str:
    return (
        f"The candidates come from the {train:,} training rows alone, and were then applied to "
        f"the other {others:,}."
    )


@note
def gives_away(attribute: str, left: float, entropy: float) -> str:
    return (
        f"{quoted(attribute)} gives away {1 - left / entropy:.0%} of the label: H(Y|B) = "
        f"{left:.2f} of {entropy:.2f} bits."
    )


@warning
def tiny_groups(
    attribute: str, part: str, tiny: Sequence[tuple[str, str, int]], groups: int
) -> str:
    examples = ", ".join(f"{short(y)} with {short(value)}: {n}" for y, value, n in tiny[:4])
    empty = sum(n == 0 for _, _, n in tiny)
    return (
        f"{len(tiny)} of {groups} groups of {quoted(attribute)} have under {TINY_GROUP} {part} "
        f"images, and {empty} have none ({examples})."
    )


# Data and models that are held in Python


@note
def scale_assumed(name: str, is_usual: bool) -> str:
    doubt = (
        ""
        if is_usual
        else " That is a guess, which may differ for other images: PIL images need none."
    )
    return f"The tensors were turned back into pictures by {name}.{doubt}"


@note
def outputs_named(names: Sequence[str]) -> str:
    return f"The model's outputs were taken to be the classes in sorted order: {some(names)}."


@warning
def nearly_perfect(errors: int, rows: int) -> str:
    return (
        f"the model gets only {errors:,} of these {rows:,} images wrong. If it was trained on "
        "them, they hide its failures: use images that it has never seen."
    )


def if_nearly_perfect(correct: np.ndarray) -> list[str]:
    errors = int((~correct).sum())
    return [nearly_perfect(errors, len(correct))] if errors < len(correct) / 200 else []


@note
def sampled(size: int, rows: int) -> str:
    return f"Looked at a sample of {size:,} of the {rows:,} rows. The others' columns are blank."


@note
def embeddings_alone() -> str:
    return (
        "No image file was found, so only your embeddings were searched, and no picture is shown."
    )


@warning
def not_applied(names: Sequence[str], needed: str) -> str:
    return f"{some(names, 8)} can be told only from {needed}, so that column is left out."


@note
def sample_offered(rows: int) -> str:
    return f"There are {rows:,} images. For a quicker first look, pass {option('sample', 2000)}."


@warning
def model_labelled(columns: Sequence[str]) -> str:
    return (
        f"the values of {some(map(quoted, columns), 8)} are model-labelled, so some are wrong. "
        "Wrong ones blur the groups, and a true gap can be larger than it looks here."
    )


@note
def stood_in(names: Sequence[str], backbone: str) -> str:
    return (
        f"{some(names, 8)} came from your model's features, so here a head on {backbone} stands "
        "in for them, and will differ on some images."
    )
