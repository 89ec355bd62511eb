"""What a method tells the rest of the program about itself."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tppr.core.settings import Section
from tppr.federated.roles import Common, Server, Site
from tppr.federated.task import Task
from tppr.nn.encoders.kinds import Need


@dataclass(frozen=True)
class Method:
    settings: type[Section]
    server: Callable[[Any, Common], Server[Any]]
    site: Callable[[Any, Common, Task, Any], Site]
    _: KW_ONLY
    on_resnet: Mapping[str, object] | None = None
    """The defaults that differ on `resnet18`."""
    fixed: tuple[str, ...] = ()
    """Settings that shape the stored state, so that `learn` cannot change them later."""
    protocol: Mapping[str, object] = field(default_factory=dict)
    """Settings of `run` that the method overrules. One that has any is for experiments only."""
    needs: Need | None = None
    """Of the encoder. By default prompts, or with `on_resnet` anything that trains."""
    calibrates_itself: bool = False
    """Whether its logits are calibrated as they are. If not, `learn` holds images out for that."""
    exposes_sites: bool = False
    """Whether a site's own numbers can be read from a total, so that masks do not hide them."""
    recipes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """The defaults that differ under each value of its setting `recipe`, if it has that."""
    forms: Mapping[str, "Method"] = field(default_factory=dict)
    """Further recipes, which have settings and halves of their own."""
    builds_on: str | None = None
    """The method whose settings under `per_method` count for this one too."""
    adds_statistics: Callable[[Any], bool] = lambda settings: False
    """Whether these settings have sites send sums over their images that its defaults do not."""

    @property
    def need(self) -> Need:
        return self.needs or (Need.PROMPTS if self.on_resnet is None else Need.TRAINING)

    @property
    def holds_out(self) -> bool:
        """Whether `learn` keeps some images out of its training."""
        return not self.calibrates_itself

    def in_form(self, recipe: object) -> "Method":
        return self.forms.get(str(recipe).strip().lower(), self)

    @property
    def conditional_defaults(self) -> dict[str, object]:
        """As a settings file would give them."""
        return {f"on_resnet.{key}": value for key, value in (self.on_resnet or {}).items()}
