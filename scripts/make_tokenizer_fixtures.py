"""Builds host/tests/fixtures/text/forms: tokenizers in the less usual forms that people keep.

    python scripts/make_tokenizer_fixtures.py PATH_TO_LLAMA_CPP

Needs what make_text_fixtures.py needs, and protobuf. Each JSON file lists cases: the small files to
put beside a tokenizer, and texts with their ids from transformers or from sentencepiece.
"""

import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import sentencepiece
from make_text_fixtures import CORPUS, FIXTURES, TEXTS, TOKENS, byte_level, write_gguf, write_json
from tokenizers import Regex
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

FORMS = FIXTURES / "forms"
CONFIG = "tokenizer_config.json"
PLAIN_TEXTS = [*TEXTS[:-1], " a  b ", "   "]
# With the 560 tokens of a fixture and <think>, the first free id is 561.
LISTED_TEXTS = ["a <|a|> the<|b|>  x<|c|>o\u030b e <think> [PAD]</s>", "<|b|>other the <|a|>"]
GEMMA_SYMBOLS = ["<start_of_turn>", "<end_of_turn>", "<table>", "\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁"]
GEMMA_TEXTS = [
    *PLAIN_TEXTS,
    "a<table> b\n\n\n\n\nc       d",
    "<start_of_turn>user\nthe<end_of_turn>",
]


def listed(content: str, **flags: bool) -> dict[str, Any]:
    return {"content": content, **flags}


def decoder(tokens: dict[int, dict[str, Any]], **more: Any) -> dict[str, Any]:
    return {CONFIG: {"added_tokens_decoder": tokens, **more}}


BESIDE_JSON = [
    decoder({561: listed("<|a|>", special=True), 562: listed("<|b|>", rstrip=True)}),
    # Ids with a gap, out of order, and of another token.
    decoder({1000: listed("<|a|>"), 600: listed("<|b|>", lstrip=True), 9: listed("<|c|>")}),
    # Texts that are tokens already.
    decoder(
        {560: listed("<think>", lstrip=True, special=True), 561: listed("e", single_word=True)}
    ),
    decoder({561: listed("ő", normalized=True), 562: listed("<|a|>")}, eos_token="<|a|>"),
    decoder({561: listed("<|b|>")}) | {"added_tokens.json": {"<|a|>": 561}},
    {CONFIG: {"eos_token": "<|b|>"}, "added_tokens.json": {"<|a|>": 562, "<|b|>": 561}},
    {CONFIG: {"additional_special_tokens": ["<|b|>", "<|a|>"], "pad_token": "[PAD]"}},
    {CONFIG: {"image_token": "<|c|>", "extra_special_tokens": {"audio_token": "<|a|>"}}},
    {CONFIG: {}, "special_tokens_map.json": {"pad_token": listed("[PAD]", lstrip=True)}},
]
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
BESIDE_MODEL = [
    decoder({560: listed("<|a|>", special=True)}, **LLAMA, add_bos_token=True, legacy=False),
    decoder({1: listed("<s>", normalized=True)}, **LLAMA, add_bos_token=False, legacy=True),
    {
        CONFIG: LLAMA | {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": False},
        "added_tokens.json": {"<|a|>": 560},
    },
]


def by_transformers(tokenizer: Path, files: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    files = files | {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"} | files[CONFIG]}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(tokenizer, Path(folder) / f"tokenizer{tokenizer.suffix}")
        for name, value in files.items():
            write_json(Path(folder) / name, value)
        reference = AutoTokenizer.from_pretrained(folder)
    encoded = [(text, reference.encode(text)) for text in texts]
    return {
        "tokenizer": str(tokenizer.relative_to(FIXTURES)),
        "files": files,
        "texts": [
            (it, ids, reference.decode(ids, skip_special_tokens=True)) for it, ids in encoded
        ],
    }


def by_sentencepiece(model: Path, texts: list[str]) -> dict[str, Any]:
    reference = sentencepiece.SentencePieceProcessor(str(model))
    encoded = [(text, reference.encode(text, add_bos=True)) for text in texts]
    return {
        "tokenizer": str(model.relative_to(FIXTURES)),
        "files": {},
        "texts": [(text, ids, reference.decode(ids)) for text, ids in encoded],
    }


def train(name: str, **settings: Any) -> Path:
    """A SentencePiece model with Llama 2's settings, but for `settings`."""
    model = io.BytesIO()
    llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(line.strip() for line in CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        minloglevel=2,
        **llama | settings,
    )
    path = FORMS / f"{name}.model"
    path.write_bytes(model.getvalue())
    return path


def write_ollama_gguf(model: Path) -> None:
    """As Ollama's converter: no template, no add_space_prefix, and no user-defined tokens."""
    original = sentencepiece.SentencePieceProcessor(str(model))
    ids = range(TOKENS)
    tests = [(original.is_unknown, 2), (original.is_control, 3), (original.is_byte, 6)]
    writer = gguf.GGUFWriter(FORMS / "ollama.gguf", "gemma3")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([original.id_to_piece(it) for it in ids])
    writer.add_token_scores([original.get_score(it) for it in ids])
    writer.add_token_types([next((kind for has, kind in tests if has(it)), 1) for it in ids])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_tensor("weight", np.zeros(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def deepseek(kind: str, llama_cpp: Path) -> dict[str, Any]:
    """A GGUF of this kind, and what the tokenizers library makes of llama.cpp's patterns."""
    source = (llama_cpp / "src/llama-vocab.cpp").read_text()
    case = source.split(f"case LLAMA_VOCAB_PRE_TYPE_{kind.upper().replace('-', '_')}:")[1]
    literals = re.findall(r'^ *(".*"),$', case.split("break;")[0], re.MULTILINE)
    steps = [pre.Split(Regex(json.loads(literal)), "isolated") for literal in literals]
    tokenizer = byte_level("gpt-4o")
    tokenizer.model.ignore_merges = False
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, to_bytes])
    (FORMS / kind).mkdir(exist_ok=True)
    write_gguf(FORMS / kind, tokenizer, None)
    return {
        "tokenizer": f"forms/{kind}/model.gguf",
        "files": {},
        "texts": [(text, tokenizer.encode(text).ids, text) for text in PLAIN_TEXTS],
    }


def main() -> None:
    FORMS.mkdir(exist_ok=True)
    qwen2 = FIXTURES / "qwen2/tokenizer.json"
    write_json(
        FORMS / "listed.json", [by_transformers(qwen2, it, LISTED_TEXTS) for it in BESIDE_JSON]
    )

    llama = train("llama")
    gemma = train("gemma", add_dummy_prefix=False, user_defined_symbols=GEMMA_SYMBOLS)
    cases = [
        by_sentencepiece(llama, PLAIN_TEXTS),
        by_sentencepiece(train("trimming", remove_extra_whitespaces=True), PLAIN_TEXTS),
        *(by_transformers(llama, it, ["the work</s>is<|a|>b c<s>d"]) for it in BESIDE_MODEL),
        by_sentencepiece(gemma, GEMMA_TEXTS),
    ]
    write_json(FORMS / "sentencepiece.json", cases)
    write_ollama_gguf(gemma)
    kinds = ["deepseek-coder", "deepseek-llm"]
    write_json(FORMS / "deepseek.json", [deepseek(kind, Path(sys.argv[1])) for kind in kinds])


if __name__ == "__main__":
    main()
