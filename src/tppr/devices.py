"""Choose where tensors live."""

from typing import Literal

import torch

from tppr.errors import TpprError

DeviceName = Literal["auto", "cpu", "cuda", "mps"]


def pick_device(name: DeviceName) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, works in available.items() if works]
    if name != "auto" and name not in usable:
        raise TpprError(f"The device '{name}' is not available here. Use {' or '.join(usable)}.")
    return torch.device(usable[0] if name == "auto" else name)
