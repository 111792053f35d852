"""Brings a weight-normed layer over from a PyTorch checkpoint, and checks it against PyTorch.

The layer is the positional convolution of facebook/wav2vec2-base-960h (Baevski, Zhou, Mohamed and
Auli, NeurIPS 2020). Needs torch, huggingface-hub and safetensors, and downloads 380 MB.
"""

import copy
from collections.abc import Mapping

import flax.linen as nn
import numpy as np
import safetensors
import torch
from huggingface_hub import hf_hub_download

import optix_ops as ox

LAYER = "wav2vec2.encoder.pos_conv_embed.conv."
TOLERANCE = 1e-5


def from_pytorch(state: Mapping[str, np.ndarray]) -> ox.WeightNormed:
    """A layer's pair, under the old names or the new."""
    if "weight_g" in state:
        v, g = state["weight_v"], state["weight_g"]
    else:
        v, g = (state[f"parametrizations.weight.original{i}"] for i in (1, 0))
    return ox.WeightNormed(v, g.reshape(g.shape or (1,) * v.ndim))


def compare(name: str, ours: np.ndarray, theirs: torch.Tensor) -> None:
    expected = theirs.detach().numpy()
    error = np.abs(np.asarray(ours) - expected).max() / np.abs(expected).max()
    print(f"{name:34} differs by at most {error:.1e} of the largest entry")
    if not error < TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


def main() -> None:
    path = hf_hub_download("facebook/wav2vec2-base-960h", "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        old = {name: file.get_tensor(LAYER + name) for name in ("weight_g", "weight_v", "bias")}
    print(f"weight_g {old['weight_g'].shape}, weight_v {old['weight_v'].shape}")

    layer = torch.nn.Conv1d(768, 768, 128, padding=64, groups=16)
    layer = torch.nn.utils.parametrizations.weight_norm(layer, dim=2)
    layer.load_state_dict({name: torch.from_numpy(value) for name, value in old.items()})
    exact = copy.deepcopy(layer).double()
    new = {name: value.numpy() for name, value in layer.state_dict().items()}
    compare("weight_g, weight_v", ox.weight_norm(*from_pytorch(old)), layer.weight)
    compare("original0, original1", ox.weight_norm(*from_pytorch(new)), layer.weight)
    compare("against PyTorch in float64", ox.weight_norm(*from_pytorch(old)), exact.weight)

    # PyTorch's kernel is (out, in, width) and Flax's is (width, in, out). v and g move together.
    v, g = from_pytorch(old)
    split = {"params": {"kernel": ox.WeightNormed(v.T, g.T), "bias": old["bias"]}}
    x = np.random.default_rng(0).standard_normal((1, 200, 768), np.float32)
    conv = nn.Conv(768, (128,), padding=64, feature_group_count=16)
    y = conv.apply(ox.merge_weight_norm(split), x)
    compare("output of the Flax layer", y, layer(torch.from_numpy(x).mT).mT)


if __name__ == "__main__":
    main()
