"""Exports networks with their real weights: python -m models.pretrained FOLDER [NAME ...]

Each gives NAME.onnx, NAME.a.npz to search with and NAME.b.npz to judge with. It needs torch, transformers, pillow and
scikit-image. The opset is 16, so that TensorRT 8.5 takes the models.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
import transformers

Network = tuple[Any, dict[str, dict[str, Any]]]
"""The module, and its inputs in the sets "a" and "b"."""

_SENTENCES = {
    "a": [
        "Translate English to German: the engine builds in half precision, but every output is wrong, and nobody "
        "knows which layer is to blame.",
        "A short one.",
    ],
    "b": [
        "Summarize: heavy rain closed three mountain roads on Tuesday, and the council expects repairs to last until "
        "the spring.",
        "Why is the sky blue?",
    ],
}


def _text(repo: str, kind: Any) -> Network:
    """The vocabulary is cut down to the tokens in use, which keeps the file small and the values real."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    network = kind.from_pretrained(repo, attn_implementation="eager", dtype=torch.float32)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sets = {
        name: tokenizer(sentences, padding="max_length", max_length=48, return_tensors="pt")
        for name, sentences in _SENTENCES.items()
    }
    used = torch.cat([tokens.input_ids for tokens in sets.values()]).unique()
    network.set_input_embeddings(torch.nn.Embedding.from_pretrained(network.get_input_embeddings().weight[used]))
    network.config.use_cache = False
    return network, {
        name: {"input_ids": torch.searchsorted(used, one.input_ids).int(), "attention_mask": one.attention_mask.int()}
        for name, one in sets.items()
    }


def _speech(repo: str, network: Any, seconds: int) -> Network:
    extractor, time = transformers.AutoFeatureExtractor.from_pretrained(repo), np.arange(16000 * seconds) / 16000

    def features(pitch: int) -> dict[str, Any]:
        tones = (np.sin(2 * np.pi * pitch * k * time * (1 + 0.02 * np.sin(time))) / k for k in range(1, 9))
        return dict(extractor(sum(tones) * np.sin(3 * time) ** 2 / 4, sampling_rate=16000, return_tensors="pt"))

    return network, {"a": features(120), "b": features(210)}


def _pictures(network: Any) -> Network:
    def pixels(picture: Any) -> dict[str, Any]:
        batch = torch.tensor(picture).permute(2, 0, 1)[None] / 255
        return {"pixel_values": (torch.nn.functional.interpolate(batch, (224, 224), mode="area") - 0.45) / 0.225}

    return network, {"a": pixels(skimage.data.astronaut()), "b": pixels(skimage.data.chelsea())}


def _eager(repo: str, kind: Any = transformers.AutoModel) -> Any:
    return kind.from_pretrained(repo, attn_implementation="eager")


NETWORKS: dict[str, Callable[[], Network]] = {
    "minilm": lambda: _text("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "t5": lambda: _text("google-t5/t5-small", transformers.T5EncoderModel),
    "whisper": lambda: _speech("openai/whisper-tiny", _eager("openai/whisper-tiny").encoder, 8),
    "smollm2": lambda: _text("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModel),
    "flan-t5": lambda: _text("google/flan-t5-small", transformers.T5EncoderModel),
    "distilbert": lambda: _text("distilbert/distilbert-base-uncased", transformers.AutoModel),
    "distilgpt2": lambda: _text("distilbert/distilgpt2", transformers.AutoModel),
    "dinov2": lambda: _pictures(_eager("facebook/dinov2-small")),
    "resnet-18": lambda: _pictures(_eager("microsoft/resnet-18", transformers.AutoModelForImageClassification)),
    "resnet-50": lambda: _pictures(_eager("microsoft/resnet-50", transformers.AutoModelForImageClassification)),
    "wav2vec2": lambda: _speech("facebook/wav2vec2-base-960h", _eager("facebook/wav2vec2-base-960h"), 2),
}


class _FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values: Any) -> Any:
        return self.model(**dict(zip(self.names, values, strict=True)))[0]


def export(name: str, folder: Path) -> None:
    network, sets = NETWORKS[name]()
    for key, inputs in sets.items():
        np.savez(folder / f"{name}.{key}.npz", **{input_name: values.numpy() for input_name, values in inputs.items()})
    names, arguments = list(sets["a"]), tuple(sets["a"].values())
    options = {"input_names": names, "output_names": ["y"], "opset_version": 16, "dynamo": False}
    torch.onnx.export(_FirstOutput(network, names).eval(), arguments, folder / f"{name}.onnx", **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for chosen in sys.argv[2:] or NETWORKS:
        export(chosen, Path(sys.argv[1]))
