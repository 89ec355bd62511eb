"""The adapter that suits an encoder."""

from tppr.adapters.adapter import Adapter
from tppr.adapters.all_weights import AllWeights
from tppr.adapters.prompts import DeepPrompts
from tppr.encoders.encoder import Encoder
from tppr.encoders.resnet import ResNet18
from tppr.encoders.vit import PromptedViT


def adapter_for(encoder: Encoder, prompts: int) -> Adapter:
    """For an encoder that meets `Need.TRAINING`. A method that trains nothing has no adapter."""
    if isinstance(encoder, ResNet18):
        return AllWeights(encoder)
    assert isinstance(encoder, PromptedViT)
    return DeepPrompts(encoder, prompts)
