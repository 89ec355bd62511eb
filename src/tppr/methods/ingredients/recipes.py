"""The named forms of `lander` and `tppr`: the settings in which each departs from the defaults."""

from typing import Literal

Recipe = Literal["published", "standard", "whitened", "totals"]
STANDARD: Recipe = "standard"

# Without our additions to its losses and its synthesis, on a ViT or a ResNet.
LANDER_AS_PUBLISHED = {
    "train.head_lr": 0.01,
    "train.correct_skew": False,
    "lander.old_rivals": False,
    "lander.intrusion_weight": 0.0,
    "lander.feature_weight": 0.0,
    "lander.relative": False,
    "synthesis.learn_statistics": True,
}
# Adam and the whitened head remain: the papers' SGD and linear head barely learn a first task.
_PUBLISHED = LANDER_AS_PUBLISHED | {"model.prompt_start": "random", "model.background": -1.0}

_WITH_STATISTICS = {
    "lander.pool": "none",
    "lander.few_classes": 4,
    "lander.old_rivals": False,
    "model.prompts": 20,
    "model.whitening_floor": 0.15,
}
# Nothing carries a trained row after its class's features, so the prompts must hardly move.
_WHITENED = _WITH_STATISTICS | {
    "lander.statistics": "features",
    "train.prompt_lr": 0.0002,
    "model.background": 0.8,
    "train.head_lr": 0.05,
}
_TOTALS = _WITH_STATISTICS | {
    "lander.statistics": "classes",
    "lander.later_rounds": 0.33,
    "train.prompt_lr": 0.0025,
    "model.background": -1.0,
    "train.head_lr": 0.01,
}

_BY_SENSITIVITY = {
    "tppr.directions": "sensitivity",
    "tppr.measured_on": "sites",
    "tppr.first_block": 0,
    "tppr.rank_rule": "soft",
    "tppr.softness": 2.0,
    "tppr.intra_replay": False,
}

# Later tasks take short steps. In `tppr` the mix with the previous prompts sees to that.
LANDER_RECIPES = {
    "published": _PUBLISHED | {"train.prompt_lr": 0.0015},
    "whitened": _WHITENED | {"train.later_prompt_scale": 0.15},
    "totals": _TOTALS | {"train.later_prompt_scale": 0.3},
}
TPPR_RECIPES = {
    "published": _PUBLISHED,
    "whitened": _WHITENED | _BY_SENSITIVITY | {"tppr.mix": 0.15},
    "totals": _TOTALS | _BY_SENSITIVITY | {"tppr.mix": 0.35},
}


def with_recipe(name: str, recipe: str | None) -> str:
    """A name stands for the standard recipe, unless it says otherwise."""
    return f"{name} ({recipe})" if recipe and recipe != STANDARD and recipe not in name else name
