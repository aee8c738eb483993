"""Runs models that others wrote through the torch.compile back end, and compares them with eager.

python -m experiments.foreign_models [PRECISION [MODEL ...]]

It needs transformers and torchvision, and downloads nothing. Without a GPU it uses the emulator.
"""

import argparse
import copy
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import ucutlass

BATCHES = (2, 3)
NEW_TOKENS = 3
# A model, its inputs for a batch size, and how a result is had from the two.
Made = tuple[nn.Module, Callable[[int], Tensor], Callable[[Any, Tensor], Tensor]]


def _first_result(model: nn.Module, x: Tensor) -> Tensor:
    return tree_leaves(model(x))[0]


def _generated(model: Any, tokens: Tensor) -> Tensor:
    """The logits of each greedy step, with a KV cache."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    return torch.stack(
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=NEW_TOKENS,
            pad_token_id=0,
            **options,
        ).logits
    )


def _language_model(name: str, head: str, **sizes: int) -> Made:
    library: Any = importlib.import_module("transformers")
    config = getattr(library, f"{name}Config")(vocab_size=96, bos_token_id=0, eos_token_id=0, **sizes)
    config.use_cache = False
    run = _first_result if head == "Model" else _generated
    return getattr(library, name + head)(config), lambda batch: torch.randint(1, 96, (batch, 20)), run


def _resnet() -> Made:
    model = importlib.import_module("torchvision.models").resnet18(num_classes=10)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        for vector in (norm.weight, norm.running_var):
            nn.init.uniform_(vector, 0.5, 1.5)  # type: ignore[arg-type]
        for vector in (norm.bias, norm.running_mean):
            nn.init.uniform_(vector, -0.5, 0.5)  # type: ignore[arg-type]
    return model, lambda batch: torch.randn(batch, 3, 40, 40), _first_result


_LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS: dict[str, Callable[[], Made]] = {
    "gpt2": lambda: _language_model("GPT2", "Model", n_layer=2, n_embd=32, n_head=4, n_positions=32),
    "llama": lambda: _language_model("Llama", "Model", **_LLAMA),
    "generate": lambda: _language_model("Llama", "ForCausalLM", **_LLAMA),
    "resnet": _resnet,
}


def matches(name: str, precision: str, device: str) -> bool:
    torch.manual_seed(0)
    model, draw, run = MODELS[name]()
    ours = copy.deepcopy(model.eval().to(device))
    ours.compile(backend="ucutlass", options={"precision": precision})
    verdicts = []
    for batch in BATCHES:
        x = draw(batch).to(device)
        with torch.no_grad():
            result, expected = (run(side, x) for side in (ours, model))
        placed = ucutlass.placements()
        launches = sum(each.launches for each in placed)
        verdicts.append(launches > 0 and torch.allclose(result, expected, rtol=1e-4, atol=1e-4))
        error = (result - expected).abs().max()
        print(f"{name}, batch {batch}: {'ok' if verdicts[-1] else 'FAILED'}, largest error {error:.1e}")
        print("".join(f"    {each}\n" for each in placed), end="", flush=True)
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("precision", nargs="?", default="auto")
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown model {min(unknown)!r}")
    os.environ.setdefault("UCUTLASS_EMULATE", "1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return int(not all([matches(name, options.precision, device) for name in options.models or MODELS]))
    except ModuleNotFoundError as error:
        print(f"error: {error}\nhint: pip install transformers torchvision", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
