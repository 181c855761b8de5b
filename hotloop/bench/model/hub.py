"""A model of `transformers`, from the Hugging Face hub or a folder, and the inputs that it takes.

Only the installed package's code runs. A model that needs code from the hub is refused.
"""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hotloop.kernels.core.checks import Shape

from ..races import is_installed, transformers
from .errors import brief
from .workload import Arguments, Example

_AXES = {
    "input_ids": "batch,tokens",
    "decoder_input_ids": "batch,tokens",
    "pixel_values": "batch,channels,height,width",
    "input_values": "batch,samples",
    "input_features": "batch,features,frames",
}


def _configuration(name: str) -> Any:
    is_folder = Path(name).is_dir()
    if is_folder and not Path(name, "config.json").is_file():
        raise ValueError(f"the folder {name} has no config.json, which `save_pretrained` writes")
    if not is_folder and (name.startswith((".", "/")) or Path(name).exists()):
        raise ValueError(f"{name} is no folder; a model is a Hugging Face name or folder, or file.py:function")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} needs code of its own, which is never run; load it in a file.py") from error
        cause = "cannot be read" if is_folder else "is no folder, and cannot be had from the Hugging Face hub"
        raise ValueError(f"{name} {cause}: {brief(error)}") from error
    if getattr(config, "quantization_config", None):  # whose loaders may fetch kernels from the hub
        raise ValueError(f"{name} is quantised, but the weights must be floating-point numbers")
    return config


def _loaded(name: str) -> Any:
    """The model in the class that it was saved from, which has its head."""
    config = _configuration(name)
    try:
        kind: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            kind = transformers.AutoModel
        options = {"config": config, "dtype": torch.float32, "trust_remote_code": False, "weights_only": True}
        try:  # attention is named here, since a configuration could name a kernel on the hub
            return kind.from_pretrained(name, attn_implementation="sdpa", **options)
        except ValueError:
            return kind.from_pretrained(name, attn_implementation="eager", **options)
    except Exception as error:
        raise ValueError(f"{name} cannot be loaded: {brief(error)}") from error


def _input_names(model: Any) -> list[str]:
    accepted, main = inspect.signature(model.forward).parameters, model.main_input_name
    if main not in accepted:
        main = next(iter(accepted))
    if model.config.is_encoder_decoder and "decoder_input_ids" in accepted:
        return [main, "decoder_input_ids"]
    if {"input_ids", "pixel_values", "return_loss"} <= accepted.keys():  # it matches texts with images, as CLIP does
        return ["input_ids", "pixel_values"]
    return [main]


def _part(config: Any, name: str) -> Any:
    """The configuration of the part of a model that reads this input."""
    parts = {"decoder_input_ids": ["decoder"], "pixel_values": ["vision_config", "encoder"]}
    found = (getattr(config, part, None) for part in parts.get(name, ["text_config", "encoder"]))
    return next((part for part in found if isinstance(part, transformers.PretrainedConfig)), config)


def _usual_shape(config: Any, name: str, batch: int) -> Shape:
    if name.endswith("input_ids"):
        tokens, limit = 128 if name == "input_ids" else 32, getattr(config, "max_position_embeddings", None) or 0
        return batch, min(tokens, limit) if limit > 0 else tokens
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        return batch, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
    if name == "input_values" and not hasattr(config, "num_mel_bins"):
        return batch, 16000
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return batch, config.num_mel_bins, 2 * config.max_source_positions
    raise ValueError(f"the model's configuration does not tell the shape of its {name}, so give --shape")


def _drawn(config: Any, name: str, shape: Shape) -> Any:
    if not name.endswith("input_ids"):
        return torch.randn(shape)
    tokens = torch.randint(config.vocab_size, shape)
    if isinstance(end := getattr(config, "eos_token_id", None), int) and 0 <= end < config.vocab_size:
        tokens[tokens == end] = (end + 1) % config.vocab_size
        tokens[..., -1] = end  # some heads read the state at a text's one end
    return tokens


def with_inputs(model: Any, shapes: Sequence[Shape]) -> Example:
    """The model with random inputs. Those that get no shape have a usual one, and the first one's batch."""
    names = _input_names(model)
    if len(shapes) > len(names):
        raise ValueError(f"--shape is given {len(shapes)} times, but the model takes only {' and '.join(names)}")
    configs = {name: _part(model.config, name) for name in names}
    chosen = dict(zip(names, shapes, strict=False))
    for name in names:
        if name not in chosen:
            chosen[name] = _usual_shape(configs[name], name, shapes[0][0] if shapes else 1)
        elif len(chosen[name]) < len(_AXES.get(name, "").split(",")) or ("_ids" in name and len(chosen[name]) > 3):
            raise ValueError(f"--shape must be {_AXES[name]} for {name}, got {','.join(map(str, chosen[name]))}")
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def arguments() -> Arguments:
        return (), {name: _drawn(configs[name], name, shape) for name, shape in chosen.items()} | options

    return Example(model, arguments(), arguments())


def example(name: str, shapes: Sequence[Shape]) -> Example:
    if not is_installed("transformers"):
        raise ValueError(f"{name} is taken for a Hugging Face model, which needs `pip install transformers`")
    return with_inputs(_loaded(name), shapes)
