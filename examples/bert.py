"""A BERT classifier in plain JAX, on weights from the Hugging Face hub or from a folder.

A linear head reads the mean of the tokens, on which sentence-transformers' models were trained. The
parameters are a flat dict, with the encoder's under the names of transformers' `BertModel`.
"""

import dataclasses
import json
import pathlib
from collections.abc import Sequence

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

Params = dict[str, jax.Array]
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
# The layers that get LoRA, as in Hu et al. (ICLR 2022).
ADAPTED = ("query", "value")


@dataclasses.dataclass(frozen=True)
class Bert:
    """`config` is that of transformers."""

    config: dict
    tokenizer: tokenizers.Tokenizer

    def tokenize(self, sentences: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(sentences)]

    def logits(self, params: Params, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """For padded `tokens` of the shape (sentences, positions)."""
        positions = jnp.arange(tokens.shape[1])
        x = (
            params["embeddings.word_embeddings.weight"][tokens]
            + params["embeddings.position_embeddings.weight"][positions][None]
            + params["embeddings.token_type_embeddings.weight"][0][None, None]
        )
        x = self._normalize(params, "embeddings.LayerNorm", x)
        is_real = positions[None] < lengths[:, None]
        for i in range(self.config["num_hidden_layers"]):
            x = self._layer(params, f"encoder.layer.{i}", x, is_real)
        return _dense(params, "head", x.mean(1, where=is_real[..., None]))

    def _layer(self, params: Params, name: str, x: jax.Array, is_real: jax.Array) -> jax.Array:
        def heads(part: str) -> jax.Array:
            rows = _dense(params, f"{name}.attention.self.{part}", x)
            return rows.reshape(*x.shape[:2], self.config["num_attention_heads"], -1)

        inputs = heads("query"), heads("key"), heads("value")
        mixed = jax.nn.dot_product_attention(*inputs, mask=is_real[:, None, None])
        x += _dense(params, f"{name}.attention.output.dense", mixed.reshape(x.shape))
        x = self._normalize(params, f"{name}.attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(_dense(params, f"{name}.intermediate.dense", x), approximate=False)
        x += _dense(params, f"{name}.output.dense", hidden)
        return self._normalize(params, f"{name}.output.LayerNorm", x)

    def _normalize(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=self.config["layer_norm_eps"])
        return x * params[f"{name}.weight"][None, None] + params[f"{name}.bias"][None, None]

    def save(self, params: Params, folder: pathlib.Path) -> None:
        """Writes the head, and the encoder for `AutoModel.from_pretrained`, with LoRA merged in."""
        merged = {name: np.asarray(x) for name, x in params.items() if ".lora_" not in name}
        for layer in {name.partition(".lora_")[0] for name in params if ".lora_" in name}:
            change = params[f"{layer}.lora_b"] @ params[f"{layer}.lora_a"]
            merged[f"{layer}.weight"] = np.asarray(params[f"{layer}.weight"] + change)
        head = {name: merged.pop(f"head.{name}") for name in ("weight", "bias")}
        safetensors.numpy.save_file(head, folder / "head.safetensors")
        safetensors.numpy.save_file(merged, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config, indent=2), encoding="utf-8")
        self.tokenizer.save(str(folder / "tokenizer.json"))


def _dense(params: Params, name: str, x: jax.Array) -> jax.Array:
    y = x @ params[f"{name}.weight"].T + jnp.expand_dims(params[f"{name}.bias"], range(x.ndim - 1))
    if f"{name}.lora_a" in params:
        y += (x @ params[f"{name}.lora_a"].T) @ params[f"{name}.lora_b"].T
    return y


def load(name: str, labels: Sequence[str], lora_rank: int = 0) -> tuple[Bert, Params]:
    """A pretrained encoder, with a head for `labels` that starts from zero."""

    def path(file: str) -> pathlib.Path:
        if pathlib.Path(name).is_dir():
            return pathlib.Path(name) / file
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file))

    config = json.loads(path("config.json").read_bytes())
    if (config["model_type"], config["hidden_act"]) != ("bert", "gelu"):
        raise ValueError(f"{name} is a {config['model_type']}, and this is BERT with GELU alone.")
    config |= {
        "architectures": ["BertModel"],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: i for i, label in enumerate(labels)},
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(path("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    params = {}
    for key, x in safetensors.numpy.load_file(path("model.safetensors")).items():
        # Older checkpoints have other names for LayerNorm's arrays.
        key = key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        if key.startswith(("embeddings.", "encoder.", "pooler.")) and x.dtype.kind == "f":
            params[key] = x.astype(np.float32)
    width, random = config["hidden_size"], np.random.default_rng(0)
    params["head.weight"] = np.zeros((len(labels), width), np.float32)
    params["head.bias"] = np.zeros(len(labels), np.float32)
    layers = [x.removesuffix(".weight") for x in params if x.endswith(".weight") and lora_rank]
    for layer in (x for x in layers if x.endswith(ADAPTED)):
        params[f"{layer}.lora_a"] = np.float32(random.normal(0, width**-0.5, (lora_rank, width)))
        params[f"{layer}.lora_b"] = np.zeros((width, lora_rank), np.float32)
    return Bert(config, tokenizer), jax.device_put(params)
