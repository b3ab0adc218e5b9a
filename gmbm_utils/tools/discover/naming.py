"""Words for a split: the phrase or the measured property that best tells its sides apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.discover import properties
from gmbm_utils.tools.discover.candidates import within_classes

MOST_PHRASES = 2000
_BUILT_IN = Path(__file__).with_name("vocabulary.txt")
_LEAST_EFFECT = 1.5
_CLEAR_PHRASE, _CLEAR_PROPERTY = 2.0, 3.0
_AS_STRONG = 0.9  # of the best phrase's shift, for the other side to be named too


@dataclass(frozen=True)
class Name:
    """What a candidate is called.

    `side` shows `phrase`, and the other side `against`, if a phrase fits it.
    """

    phrase: str
    side: int
    against: str | None = None
    is_measured: bool = False
    is_the_class: bool = False
    effect: float = 0.0  # deviations between the sides, within the classes


def read_vocabulary(given: str | Path | Sequence[str] | None) -> list[str]:
    """Read phrases from a list, or a file with one a line. None gives the built-in ones."""
    if given is None or isinstance(given, str | Path):
        path = Path(given or _BUILT_IN).expanduser()
        try:
            given = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Save it as UTF-8, with one phrase a line."
            ) from None
    phrases = list(dict.fromkeys(filter(None, (" ".join(str(x).split()) for x in given))))
    if not 1 <= len(phrases) <= MOST_PHRASES:
        raise InputError(
            f"{option('vocabulary')} has {len(phrases):,} phrases, but takes from 1 to "
            f"{MOST_PHRASES:,}."
        )
    return phrases


@dataclass(frozen=True)
class Lexicon:
    """Directions among the image-text model's vectors."""

    phrases: Sequence[str]
    axes: np.ndarray
    classes: Sequence[str]  # their descriptions; none if their names say nothing
    class_axes: np.ndarray

    @classmethod
    def of(cls, model: ImageText, phrases: Sequence[str], classes: Mapping[str, str]) -> "Lexicon":
        # What all such phrases share would make each of them rise and fall with the others.
        usual = model.phrases([f"a photo with {x}" for x in read_vocabulary(None)]).mean(0)
        axes = model.phrases([f"a photo with {x}" for x in phrases]) - usual
        if not classes:
            return cls(phrases, axes, (), axes[:0])
        described = model.phrases(list(classes.values()))
        return cls(phrases, axes, list(classes), described - described.mean(0))

    def name(self, vectors: np.ndarray, sides: np.ndarray, labels: np.ndarray) -> Name | None:
        shifts, effects = _shifts(vectors @ self.axes.T, sides, labels)
        best = int((shifts * effects).argmax())  # one that moves both far and steadily
        if self.classes:
            _, own = _shifts(vectors @ self.class_axes.T, sides, labels)
            if np.abs(own).max() >= max(abs(effects[best]), _LEAST_EFFECT):
                return Name(
                    self.classes[int(own.argmax())], 1, is_the_class=True, effect=np.abs(own).max()
                )
        if abs(effects[best]) < _LEAST_EFFECT:
            return None
        opposite = int((shifts * np.sign(shifts[best])).argmin())
        is_named = -shifts[opposite] / shifts[best] >= _AS_STRONG
        against = (
            self.phrases[opposite] if is_named and abs(effects[opposite]) >= _LEAST_EFFECT else None
        )
        return Name(self.phrases[best], int(shifts[best] > 0), against, effect=abs(effects[best]))


def by_property(measured: np.ndarray, sides: np.ndarray, labels: np.ndarray) -> Name | None:
    _, effects = _shifts(measured, sides, labels)
    best = int(np.abs(effects).argmax())
    if abs(effects[best]) < _CLEAR_PROPERTY:
        return None
    low, high = properties.ENDS[best]
    return Name(low, int(effects[best] < 0), high, is_measured=True, effect=abs(effects[best]))


def better(phrase: Name | None, measured: Name | None) -> Name | None:
    """Choose between a candidate's phrase and its measured name.

    Text, a grid or grain all measure as sharpness, so there a clear phrase says more.
    """
    if (
        phrase
        and measured
        and measured.phrase == properties.ENDS[0][0]
        and phrase.effect >= _CLEAR_PHRASE
    ):
        return phrase
    return max(filter(None, (measured, phrase)), key=lambda name: name.effect, default=None)


def _shifts(
    values: np.ndarray, sides: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Side B's mean less side A's, within the classes: as it is, and in deviations."""
    side = within_classes(sides[:, None].astype(float), labels)[:, 0]
    centred = within_classes(values.astype(float), labels)
    shifts = side @ centred / max(side @ side, 1e-9)
    return shifts, shifts / (centred - np.outer(side, shifts)).std(0).clip(min=1e-6)
