"""An image-text model, SigLIP by default, which scores how well a phrase describes an image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.notes import cause_of, quote
from gmbm_utils.engine.core.settings import SIGLIP, Network
from gmbm_utils.engine.core.stores import open_memo
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.embeddings import Frozen
from gmbm_utils.engine.networks.siglip import Tower
from gmbm_utils.engine.networks.weights import weights_digest
from gmbm_utils.errors import InputError, option


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


class ImageText:
    """Images and phrases as unit vectors. Both are cached, so a new phrase takes seconds."""

    def __init__(
        self, cache: Path, name: str | Path | None = None, precision: str = "auto"
    ) -> None:
        name = str(name or os.environ.get("GMBM_TEXT_MODEL") or SIGLIP)
        folder = Path(name).expanduser()
        self.name = str(folder) if folder.is_dir() else name
        self._cache = cache
        settings = self._load("AutoImageProcessor")
        self._config = self._load("AutoConfig")
        if self._config.model_type != "siglip":
            raise InputError(
                f"{name} is a {self._config.model_type} model. {option('text_model')} takes one of "
                f"the SigLIP family, such as {SIGLIP}."
            )
        vision = self._config.vision_config
        self.size = vision.image_size
        tower = Tower(
            *(vision.hidden_size, vision.num_hidden_layers, vision.num_attention_heads),
            *(vision.intermediate_size, vision.patch_size, self.size),
            Image.Resampling(settings.resample).name.lower(),
        )
        self.network = Network(tower.name, self.name, precision=precision)
        self._identity = weights_digest(self.name)

    def _load(self, kind: str, **options: Any) -> Any:
        try:
            import transformers
        except ImportError:
            raise InputError(
                'Words need more packages. In your clone, run: pip install ".[words]"'
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        load = partial(getattr(transformers, kind).from_pretrained, self.name, **options)
        try:
            with torch.random.fork_rng(devices=[]):
                # The cached copy first: with the hub down, asking it takes minutes.
                with suppress(OSError, TypeError, ValueError):
                    return load(local_files_only=True)
                return load()
        except Exception as error:  # the hub client's errors share no base class
            raise InputError(
                f"The image-text model {self.name} could not be loaded ({cause_of(error)}). "
                f"Download its files elsewhere, and name their folder with {option('text_model')} "
                "or GMBM_TEXT_MODEL."
            ) from None

    @cached_property
    def _model(self) -> Any:
        return self._load("AutoModel", use_safetensors=True).float().eval().requires_grad_(False)

    def images(self, files: Files) -> np.ndarray:
        chunks = Frozen.of(self.network, self.size).arrays(
            files, self._cache, devices.pick_device()
        )
        return np.concatenate(list(chunks))

    def captions(self, phrases: Sequence[str]) -> np.ndarray:
        """The mean of each phrase as it is and as a photo's caption."""
        return _unit(self.phrases(phrases) + self.phrases([f"a photo of {x}" for x in phrases]))

    @torch.no_grad()
    def phrases(self, phrases: Sequence[str]) -> np.ndarray:
        keys = {phrase: digest(self._identity, phrase) for phrase in phrases}
        with open_memo(self._cache / "phrases.sqlite") as memo:
            if lacking := [phrase for phrase, key in keys.items() if memo.get(key) is None]:
                tokens = self._tokens(lacking)
                for phrase, row in zip(lacking, tokens.split(1), strict=True):
                    vector = self._model.text_model(input_ids=row).pooler_output
                    memo.put([(keys[phrase], vector.numpy().tobytes())])
            stored = [memo.get(keys[phrase]) or b"" for phrase in phrases]
        return _unit(np.stack([np.frombuffer(vector, np.float32) for vector in stored]))

    def _tokens(self, phrases: list[str]) -> Tensor:
        most = self._config.text_config.max_position_embeddings
        # SigLIP was trained on lower-case text, padded to its full length.
        rows = self._load("AutoTokenizer")(
            [phrase.lower() for phrase in phrases], padding="max_length", max_length=most
        )["input_ids"]
        for phrase, row in zip(phrases, rows, strict=True):
            if len(row) > most:
                raise InputError(
                    f"The phrase {quote(phrase)} is too long: it has {len(row)} tokens, and the "
                    f"text model reads {most}. Shorten it."
                )
        return torch.tensor(rows)
