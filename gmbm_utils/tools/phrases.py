"""The phrases that users give for an attribute's values, or for their classes."""

from collections.abc import Mapping, Sequence

from gmbm_utils.engine.core.notes import quote, some
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.categories import value_key
from gmbm_utils.tools.data.cells import fold, tidy

MOST_VALUES = 100


def attributes(given: object) -> dict[str, list[str]]:
    """Parse attributes' phrases, from a dictionary or texts such as "scene=indoors,outdoors"."""
    example = f"as in {option('attribute', 'scene=indoors,outdoors')}"
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list | tuple) and all(isinstance(x, str) and "=" in x for x in texts):
        pairs = [tuple(text.split("=", 1)) for text in texts]
    else:
        pairs = list(given.items()) if isinstance(given, Mapping) else []
    if not pairs or not all(
        tidy(str(name)) and isinstance(x, str | list | tuple) for name, x in pairs
    ):
        raise InputError(f"An attribute is a name and a phrase for each of its values, {example}.")
    found: dict[str, list[str]] = {}
    for name, listed in pairs:
        name = tidy(str(name))
        phrases = [tidy(str(x)) for x in (listed.split(",") if isinstance(listed, str) else listed)]
        if fold(name) in map(fold, found):
            raise InputError(f"The attribute {quote(name)} is given twice. Keep one.")
        if not all(phrases):
            raise InputError(f"{quote(name)} has an empty phrase. Remove it, or its comma.")
        if not 2 <= len(set(map(value_key, phrases))) == len(phrases) <= MOST_VALUES:
            raise InputError(
                f"{quote(name)} needs from 2 to {MOST_VALUES} different phrases, one for each "
                f"value, {example}. It has {some(map(quote, phrases))}."
            )
        found[name] = phrases
    return found


def descriptions(given: Mapping[object, str], classes: Sequence[str]) -> dict[str, str]:
    """A phrase for each class, in the classes' order. One that is not described keeps its name."""
    known = {value_key(name): name for name in classes}
    found = {name: name.replace("_", " ") for name in classes}
    for name, phrase in given.items():
        if str(name) not in classes and value_key(str(name)) not in known:
            raise InputError(
                f"{option('describe')} names {quote(name)}, which is no class. Choose from: "
                f"{some(classes, 20)}."
            )
        if not isinstance(phrase, str) or not tidy(phrase):
            raise InputError(f"The phrase for {quote(name)} is empty. Say what its images show.")
        found[str(name) if str(name) in classes else known[value_key(str(name))]] = tidy(phrase)
    if len(set(map(fold, found.values()))) < len(found):
        raise InputError(f"Two classes have one phrase. Tell them apart with {option('describe')}.")
    return found
