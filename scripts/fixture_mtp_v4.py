"""DeepSeek-V4's MTP head, which transformers lacks: its layer, wired as llama.cpp wires the head."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from fixture_cases import Case
from fixture_layouts import Tensors
from make_deepseek_v4_fixtures import SAVED, published_name, random_tensor
from make_fixtures import WEIGHTS, read_config
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

V4 = Case("deepseek-v4", SAVED)
ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}


class V4Head:
    """A model of one layer whose input streams are replaced. It is used like an `MtpModel`."""

    def __init__(self, model: Any) -> None:
        config = read_config(Case("head", SAVED | ONE_LAYER))
        size = config.hidden_size
        self.model = model
        self.inner: Any = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self.inner.eval()
        norm = type(self.inner.model.norm)
        self.own = torch.nn.ModuleDict(
            {name: norm(size, eps=config.rms_norm_eps) for name in ("enorm", "hnorm")}
            | {name: torch.nn.Linear(size, size, bias=False) for name in ("e_proj", "h_proj")}
        )
        self.layers = torch.nn.ModuleList([self.own, self.inner.model])
        for name, tensor in self.layers.state_dict().items():
            tensor.copy_(random_tensor(name, list(tensor.shape), config.n_routed_experts))

    def forward_layer(
        self, _index: int, states: torch.Tensor, _positions: Any, _cache: None, input_ids: Any
    ) -> torch.Tensor:
        """The streams after the layer."""
        embedded = self.own.e_proj(self.own.enorm(self.model.model.embed_tokens(input_ids)))
        streams = states.unflatten(-1, (SAVED["hc_mult"], -1))
        streams = self.own.h_proj(self.own.hnorm(streams)) + embedded[:, :, None]
        layer = self.inner.model.layers[0]
        outputs = []
        with (
            layer.register_forward_pre_hook(lambda _layer, _inputs: (streams,)),
            layer.register_forward_hook(lambda _layer, _inputs, out: outputs.append(out)),
        ):
            self.inner.model(input_ids, use_cache=False)
        return outputs[0].flatten(2)

    def shared_head(self, states: torch.Tensor) -> torch.Tensor:
        """Narrows the streams by the head's own weights, for the model's LM head."""
        narrowed = self.inner.model.hc_head(states[None].unflatten(-1, (SAVED["hc_mult"], -1)))
        return self.model.lm_head(self.inner.model.norm(narrowed))[0]

    def published(self) -> Tensors:
        """Its tensors under DeepSeek's names."""
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            saved = load_file(Path(folder) / WEIGHTS)
        named = {published_name(name).removeprefix("layers.0."): it for name, it in saved.items()}
        shared = ("embed.weight", "head.weight", "lm_head.weight")
        tensors = named | self.own.state_dict()
        return {f"mtp.0.{name}": it.half() for name, it in tensors.items() if name not in shared}
