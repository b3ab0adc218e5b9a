"""What decides a run."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gmbm_utils.engine.core.settings import DataSpec, Network, Option, Recipe, check_whole
from gmbm_utils.engine.framework.registry import METHODS, checked_options

# For runs that were stored before these options existed.
_FORMER_DEFAULTS: dict[str, dict[str, Option]] = {
    **dict.fromkeys(("end", "fairkl"), {"activation": "relu"}),
    **dict.fromkeys(("surroundings", "unlabelled-head"), {"price": 100.0}),
}


@dataclass(frozen=True)
class RunSpec:
    """One stage of training, with every default filled in. A later stage names its parent."""

    data: DataSpec
    method: str = "erm"
    network: Network = Network()
    recipe: Recipe = Recipe()
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    parent: "RunSpec | None" = None

    def __post_init__(self) -> None:
        check_whole("seed", self.seed, 0)
        object.__setattr__(self, "options", checked_options(self.method, self.options))

    def using(self, method: str, parent: "RunSpec | None" = None, **options: Option) -> "RunSpec":
        """Copy the data, network, recipe and seed for another method."""
        return replace(self, method=method, options=options, parent=parent)

    def with_recipe(self, **changes: Any) -> "RunSpec":
        return replace(self, recipe=replace(self.recipe, **changes))

    def stages(self) -> list["RunSpec"]:
        """List the stages before this one, and then itself."""
        return [*(self.parent.stages() if self.parent else []), self]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunSpec":
        """A stored specification, as it was trained, even if its method is not registered here."""
        spec = cls(
            DataSpec(**saved["data"] | {"attributes": tuple(saved["data"]["attributes"])}),
            network=Network(**saved["network"]),
            recipe=Recipe(**saved["recipe"]),
            seed=saved["seed"],
            parent=cls.from_dict(saved["parent"]) if saved["parent"] else None,
        )
        options = saved["options"]
        if method := METHODS.get(saved["method"]):
            former = _FORMER_DEFAULTS.get(saved["method"], {})
            options = asdict(method.Options()) | former | options
        object.__setattr__(spec, "method", saved["method"])
        object.__setattr__(spec, "options", options)
        return spec
