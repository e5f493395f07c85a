"""Writes what transformers makes of awkward texts and of conversations.

    python tokenizer_ids.py FOLDER

Each subfolder is a tokenizer with an `expected.json`: pairs of a text and its `ids`, and in `chats`
messages, the template's variables and their rendering.
"""

import json
import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

# fmt: off
PIECES = [
    "the", " the", " valley", " Valley's", "I'LL", " 1234567", "3.14", " ", "   ", "\n", "\n\n",
    " \n ", "\r\n", "\t", "...", " @-@ ", "naïve", "e\u0301", "\u212b", "日本語", "हिन्दी", "🙂",
    "👩\u200d🔬", "\u00a0", "\u2028", "\x85", "\x1c", "<|im_start|>", "<|endoftext|>", "<s>", "<|",
]
# fmt: on
CONVERSATIONS = [
    [{"role": "user", "content": " <b>Hi</b> & {{ bye }}\n"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "2 + 2?"},
        {
            "role": "assistant",
            "content": "<think>Hm</think>\n\n4",
            "reasoning": "Hm",
            "tool_calls": None,
            "call": {"z": [1, "é<"], "a": {}},
        },
        {"role": "user", "content": "Sure?"},
    ],
]
# Uses what the templates of Qwen3 and Llama 3 need from Jinja and from Python's strings.
TEMPLATE = """{{ eos_token }}
{% set found = namespace(last=-1) %}
{% for message in messages[::-1] %}
    {% if message.role == 'user' %}
        {% set found.last = messages | length - 1 - loop.index0 %}
        {% break %}
    {% endif %}
{% endfor %}
{% for message in messages %}
    {% generation %}
    {{- message.role.upper() ~ ': ' ~ message.content.split('</think>')[-1].lstrip('\\n') | trim }}
    {% endgeneration %}
    {% if message.call is defined and tools is none %}{{ message.call | tojson }}{% endif %}
    {% if loop.index0 == found.last and not message.content.startswith('2') %}last{% endif %}
    {%generation-%} {{ message.thinking }} {{ message.reasoning_content }} {%endgeneration%}
    {{ message.tool_calls is defined }} {{ message.content is sequence }} {{ message is sequence }}
{% endfor %}
{% if tools is iterable and tools | length %}
    {{ tools | tojson(indent=4) }} {{ tools }}
    {{ tools | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}
{% endif %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}
"""


def texts() -> list[str]:
    rng = random.Random(0)
    mixed = ["".join(rng.choices(PIECES, k=length)) for length in (1, 10, 100, 12_000)]
    return ["", " " * 9000 + "\nend", "a" * 20_000, *mixed]


def write(folder: Path, tokenizer: Any) -> None:
    tokenizer.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    expected = {
        "ids": [(text, tokenizer.encode(text, add_special_tokens=False)) for text in texts()],
        "chats": [
            (chat, variables, render(chat, **variables))
            for chat in CONVERSATIONS
            for variables in ({}, {"tools": [{"name": "é", "b": [1.5, {}], "a": None}]})
        ],
    }
    (folder / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    root = Path(sys.argv[1])
    write(root / "smollm2", AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    # The pipelines of the other families, with vocabularies trained on the spot.
    families: dict[str, Any] = {"qwen": Qwen2Tokenizer, "sentencepiece": LlamaTokenizer}
    for name, family in families.items():
        tokenizer = family().train_new_from_iterator(texts()[-2:], 500, show_progress=False)
        tokenizer.chat_template = TEMPLATE
        write(root / name, tokenizer)


if __name__ == "__main__":
    main()
