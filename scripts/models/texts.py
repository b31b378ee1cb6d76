"""Small tokenizers of each kind, with chat templates that use what published ones do."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

TEXTS = [
    "Hello, world! It's 12345 o'clock.",
    "  two spaces,\ttabs\n\nand lines \r\n",
    "naïve café, cafe\u0301, 日本語のテキスト, and 🦀🚀👩‍🔬 crabs",
    "a <s> special </s><|im_end|> token and a <tool> added later",
]
CHATS = [
    [("user", TEXTS[0])],
    [("system", ' Be <b>brief</b> & "kind", s\'il te plaît. '), ("user", TEXTS[2])],
    [("user", "Why?"), ("assistant", "<think>\nHm.\n</think>\n\nBecause."), ("user", TEXTS[1])],
]
WORDS = (
    r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Slices, defaults for undefined names, the date, JSON, and the whitespace rules.
HEADERS = """{{- bos_token }}
{%- if not date is defined %}
    {%- set date = strftime_now("%Y") | length if strftime_now is defined else "none" %}
{%- endif %}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content'] | trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{% if tools is not none or tools is iterable or documents %}tools{% endif %}
    {# A comment. #}
date: {{ date }}, {{ system | default(none) }}, {{ add_generation_prompt }}
{{ {"system": system | default(""), "at": [1, 2.5, true, none, []]} | tojson }}
{{ messages | tojson(indent=2, ensure_ascii=true, sort_keys=true) }}
{% for message in messages %}
  {% if 'tool_calls' in message %}{% continue %}{% endif %}
  [{{ message.role.title() }} {{ loop.index }}] {{ message['content'] | trim + eos_token }}
{% endfor %}
"""
# Namespaces, reversed slices, macros, methods of strings and dictionaries, and generation tags.
THINKING = """{%- macro open(role) %}{{ '<|im_start|>' ~ role ~ '\\n' }}{% endmacro %}
{%- set found = namespace(last=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == "user" and message.content is string
        and not message.content.startswith(('<a', '<b')) %}
        {%- set found.last = messages | length - 1 - loop.index0 %}
        {%- break %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {{- open(message.get('role', 'user')) }}
    {%- if message.role == "assistant" and loop.index0 < found.last and loop.previtem.role == "user" %}
        {%- generation %}
        {{- message.content.split('</think>')[-1].lstrip('\\n') }}
        {%- endgeneration %}
    {%- elif not message.tool_calls %}
        {{- message.content.rstrip().replace('e', 'E') }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt and (enable_thinking is not defined or enable_thinking is not false) %}
    {{- open('assistant') }}
{%- endif %}
"""
# Selecting by attribute, and refusing a conversation.
ALTERNATING = (
    "{{ bos_token }}{% for message in messages | rejectattr('role', 'equalto', 'tool') | list %}"
    "{% if (message['role'] == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}"
    "{% elif message['role'] == 'user' %}{{ ' [INST] ' + message['content'].strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + message['content'] + eos_token }}{% endif %}{% endfor %}"
)


def describe(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The tokens of each text and chat, and the text of those tokens."""

    def text(text: str) -> dict[str, Any]:
        tokens = tokenizer.encode(text)
        decoded = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return {"text": text, "tokens": tokens, "decoded": decoded}

    def chat(messages: list[tuple[str, str]]) -> dict[str, Any]:
        conversation = [{"role": role, "content": content} for role, content in messages]
        try:
            tokens = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
        except Exception as error:
            if type(error).__name__ != "TemplateError":
                raise
            return {"messages": messages, "error": str(error)}
        return {"messages": messages, "tokens": tokens}

    return {"texts": [text(each) for each in TEXTS], "chats": [chat(each) for each in CHATS]}


def byte_level(with_bos: bool) -> Tokenizer:
    """As Llama 3's, which puts BOS before a text, or as Qwen's, which normalises it."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS[:2], trainer)
    if with_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    else:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def byte_fallback() -> Tokenizer:
    """As Llama 2's and Mistral's: a word begins with its space, and an unknown character becomes bytes."""
    merges = [("▁", "w"), ("l", "l"), ("▁", "t"), ("a", "n"), ("▁", "an")]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    pieces += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def write_tokenizers(root: Path) -> None:
    ends = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>", "special": True}}
    truncating = byte_level(with_bos=True)
    truncating.enable_truncation(8)
    plain = byte_level(with_bos=False)
    added = {str(plain.get_vocab_size()): {"content": "<tool>", "special": False, "normalized": False}}
    named = [{"name": "tool_use", "template": "unused"}, {"name": "default", "template": ALTERNATING}]
    kinds: dict[str, tuple[Tokenizer, dict[str, Any], str | None]] = {
        "headers": (truncating, ends | {"chat_template": HEADERS}, None),
        "thinking": (plain, {"chat_template": "unused", "added_tokens_decoder": added}, THINKING),
        "alternating": (byte_fallback(), ends | {"chat_template": named}, None),
    }
    sizes = [
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "head_dim",
        "num_attention_heads",
        "vocab_size",
    ]
    for name, (tokenizer, settings, template_file) in kinds.items():
        folder = root / name
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        if template_file:
            (folder / "chat_template.jinja").write_text(template_file)
        (folder / "expected.json").write_text(
            json.dumps(describe(PreTrainedTokenizerFast.from_pretrained(folder)))
        )
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | dict.fromkeys(sizes, 8)))
