"""Builds the tiny tokenizers in host/tests/fixtures/text, and what transformers makes of them.

    python scripts/make_text_fixtures.py

Needs transformers, sentencepiece, tiktoken and gguf. Each folder holds one tokenizer twice, as
`tokenizer.json` and inside `model.gguf`, beside a model of one number.
"""

import base64
import io
import json
from pathlib import Path
from typing import Any

import gguf
import jinja2
import numpy as np
import sentencepiece
import tiktoken
from safetensors.numpy import save_file
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "host/tests/fixtures/text"
TOKENS = 560
SPECIAL = ["<unk>", "<s>", "</s>"]
PLAIN_ADDED = "<think>"

TEXTS = [
    "",
    "The Work isn't what THEY'RE licensing, it's camelCase's.",
    "fn main() {\n\tlet x = a[10] / 1234567;  // 3.14\r\n\n    return x;\n}\n",
    "  déjà vu, naïve Ångström, cafe\u0301   ",
    "日本語のテキスト、中文，한국어 ١٢٣",
    "🦀 👩‍👩‍👧 ❤️\x00\x7f\u00a0\u00ad",
    "a</s>b <think> c<s>",
]
CORPUS = (ROOT / "LICENSE-APACHE").read_text().splitlines() + TEXTS[1:5] * 20
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ' Is 1 < 2 & "é"? '},
    {"role": "assistant", "content": "<think>hm</think>Yes."},
    {"role": "user", "content": "Why?"},
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEMPLATES = [
    (
        "{% for m in messages %}\n  {% if m.role == 'user' %}\n"
        "  {{ m.content }}\n  {% endif %}\n{% endfor %}\n"
    ),
    (
        "{{ bos_token }}{{ pad_token }}{{ tools is none }}{{ tools is iterable }}\r\n"
        "{{ nothing is defined }}"
    ),
    "{{ messages[1].content.strip().upper() }}{{ messages[2]['content'].split('</think>')[-1] }}",
    (
        "{% for m in messages[::-1] %}{% if m.role.startswith('a') %}{% break %}{% endif %}"
        "{{ m.role }}{% endfor %}"
    ),
    (
        "{% set n = namespace(i=0) %}{% for k, v in messages[0].items() %}"
        "{% set n.i = n.i + 1 %}{{ k }}{% endfor %}{{ n.i }}"
    ),
    "{{ messages[:2] | tojson }}{{ [1, 2.5, true, none, {}] | tojson(separators=(',', ':')) }}",
    (
        "{{ {'b': messages[1], 'a': [[], '🦀']} | "
        "tojson(indent=2, sort_keys=true, ensure_ascii=true) }}"
    ),
    "a {%- generation %}\n generation {% endgeneration -%} b",
    "{{ strftime_now('%Y-%m-%d') | length }}",
]
# For Jinja2 itself: the sandbox of transformers lets no list change.
JINJA2_TEMPLATES = [
    (
        "{% set q = namespace(ids=[]) %}{% macro add(m) %}{% set _ = q.ids.append(m.role) %}"
        "{% endmacro %}{% for m in messages %}{{ add(m) }}{% endfor %}{{ q.ids.pop(0) }}{{ q.ids }}"
    ),
    (
        "{% set a = [3] %}{% set b = a %}{% set c = a.copy() %}{% do b.extend([1, 2]) %}"
        "{% do a.insert(-1, 9) %}{% do a.remove(1) %}{{ b }}{% do a.sort(reverse=true) %}{{ b }}"
        "{% do a.reverse() %}{{ b.index(9) }}{{ a.pop() }}{{ a + c }}{{ a.clear() }}{{ b or c }}"
    ),
    (
        "{% set d = {'a': []} %}{% do d.a.append(1) %}{% do d.update({'b': 2}, c=3) %}"
        "{% do d.setdefault('e', []).append(4) %}{{ d.pop('b') }}{{ d.pop('z', 0) }}{{ d }}"
        "{{ d.popitem() }}{{ d.get('c') }}{% for k, v in d.items() %}{{ k }}{{ v }}{% endfor %}"
    ),
    (
        "{% set first = messages.pop(0) %}{% do messages[0].update(role=first.role) %}"
        "{{ messages }}{% set w = 'a b'.split() %}{% do w.append(w[:]) %}{{ w }}{{ 'c d'.split().pop() }}"
    ),
    (
        "{% macro f(l) %}{% do l.append(0) %}{{ l }}{% endmacro %}"
        "{% for i in [1, 2] %}{{ f([i]) }}{% set l = [] %}{{ f(l) }}{{ l == [0] }}{% endfor %}"
        "{% raw %}{{ [] }}{% endraw %}{# {{ [ #}{{ '[%}' }}{{ {'a': {'b': [1][0]}}['a'] }}"
    ),
    "{{ '{\\n' | indent(2, first=true) }}{{ 'a\\nb\\n\\n' | indent(1) }}{{ 'c\\nd' | indent }}",
    "{{ 1e-05 }} {{ 1.5e300 }} {{ 1e16 }} {{ 1e15 }} {{ 0.0001 }} {{ -2.5e-7 }} {{ 1 / 3000000 }}",
    (
        "{% set x = 0.00001 %}{{ 'a' ~ x ~ -x * 2 ~ [x] }} {{ x | string }} {{ x | trim }} "
        "{{ [x, 1] | join(',') }} {{ {'k': (x, 'y')} }} {{ x ~ 1 if x is not none else 2 }}"
    ),
]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama-bpe": CONTRACTION
    + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + SPACES,
    "qwen2": CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "gpt-4o": "|".join(
        [
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
            + CONTRACTION
            + "?",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
            + CONTRACTION
            + "?",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
            SPACES,
        ]
    ),
}
PATTERNS["kimi-k2"] = r"[\p{Han}]+|" + (
    PATTERNS["gpt-4o"].replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")
)
PATTERNS["minimax-m2"] = PATTERNS["gpt-4o"]
ADD_BOS = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def byte_level(kind: str) -> Tokenizer:
    """Trained on whole lines, so that its merges cross every boundary that a pattern must keep."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "gpt-4o", "kimi-k2")))
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    alphabet = pre.ByteLevel.alphabet()
    if kind == "smollm":
        alphabet.remove("ġ")  # SmolLM2 too has no token for some bytes.
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if kind == "smollm":
        steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    else:
        steps = [pre.Split(Regex(PATTERNS[kind]), "isolated"), to_bytes]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "llama-bpe":
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ADD_BOS])
    return tokenizer


def sentence_pieces() -> tuple[Tokenizer, list[float]]:
    """A SentencePiece model with Llama 2's settings, as a `tokenizer.json`, and its scores."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(line.strip() for line in CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = {original.id_to_piece(i): i for i in range(TOKENS)}
    halves = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = ADD_BOS
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    for text in TEXTS[:-1]:
        assert tokenizer.encode(text).ids == original.encode(text, add_bos=True), text
    return tokenizer, [original.get_score(i) for i in range(TOKENS)]


def gemma4_pieces() -> Tokenizer:
    """The same pieces in the pipeline of Gemma 4, whose GGUF lists the merges."""
    tokenizer, _ = sentence_pieces()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def token_type(piece: str) -> gguf.TokenType:
    if piece in SPECIAL:
        return gguf.TokenType.UNKNOWN if piece == "<unk>" else gguf.TokenType.CONTROL
    if piece == PLAIN_ADDED:
        return gguf.TokenType.USER_DEFINED
    return gguf.TokenType.BYTE if piece.startswith("<0x") else gguf.TokenType.NORMAL


def write_gguf(folder: Path, tokenizer: Tokenizer, scores: list[float] | None) -> None:
    pieces = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    with_merges = "gemma4" if folder.name == "gemma4" else "gpt2"
    writer.add_tokenizer_model("llama" if scores else with_merges)
    writer.add_token_list(pieces)
    writer.add_token_types([token_type(piece) for piece in pieces])
    if scores:
        writer.add_token_scores([*scores, -1000.0])
    else:
        writer.add_tokenizer_pre(folder.name)
        writer.add_token_merges(
            [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
        )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)
    writer.add_tensor("weight", np.zeros(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_case(name: str, tokenizer: Tokenizer, scores: list[float] | None = None) -> Any:
    folder = FIXTURES / name
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.add_tokens([AddedToken(PLAIN_ADDED, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", config)
    save_file({"weight": np.zeros(1, np.float32)}, folder / "model.safetensors")
    write_gguf(folder, tokenizer, scores)

    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    encoded = [(text, reference.encode(text)) for text in TEXTS]
    expected = {
        "texts": [
            (text, ids, reference.decode(ids, skip_special_tokens=True)) for text, ids in encoded
        ],
        "chat": reference.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, return_dict=False
        ),
        "eos": reference.eos_token_id,
    }
    write_json(folder / "expected.json", expected)
    return reference


def write_tiktoken(folder: Path) -> None:
    """The folder's tokens as Kimi publishes its own, and what tiktoken makes of the texts."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    added = {piece: ids.pop(piece) for piece in [*SPECIAL, PLAIN_ADDED]}
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.__getitem__, piece)): ids[piece] for piece in sorted(ids)}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {
            number: flags | {"content": piece, "special": piece in SPECIAL}
            for piece, number in added.items()
        },
    }
    write_json(folder / "tokenizer_config.json", config)
    reference = tiktoken.Encoding(
        "tiny", pat_str=PATTERNS[folder.name], mergeable_ranks=ranks, special_tokens=added
    )
    encoded = [(text, reference.encode(text, allowed_special="all")) for text in TEXTS]
    write_json(folder / "tiktoken.json", encoded)


def write_jinja2_renderings() -> None:
    jinja = jinja2.Environment(extensions=["jinja2.ext.do"])
    turns = [("user", "a"), ("assistant", "b")]
    rendered = []
    for template in JINJA2_TEMPLATES:
        messages = [{"role": role, "content": content} for role, content in turns]
        rendered.append((template, jinja.from_string(template).render(messages=messages)))
    write_json(FIXTURES / "jinja2.json", rendered)


def main() -> None:
    for kind in ["smollm", *PATTERNS]:
        write_case(kind, byte_level(kind))
    write_tiktoken(FIXTURES / "kimi-k2")
    write_case("gemma4", gemma4_pieces())
    reference = write_case("sentencepiece", *sentence_pieces())
    rendered = [
        (
            template,
            reference.apply_chat_template(CONVERSATION, chat_template=template, tokenize=False),
        )
        for template in TEMPLATES
    ]
    write_json(FIXTURES / "templates.json", rendered)
    write_jinja2_renderings()


if __name__ == "__main__":
    main()
