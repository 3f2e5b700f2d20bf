"""Next-token prediction on your own text, or on TinyStories.

    srwm-smt train --config=smt/text --workdir=runs/stories
    srwm-smt train --config=smt/text --config.task.path=books/ --workdir=runs/books
    srwm-smt train --config=smt/text --config.task.path=posts.jsonl.gz \
        --config.task.tokenizer=openai-community/gpt2 --workdir=runs/posts

docs/data.md describes the files and the tokenizers.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.text(variant, length=1024 if variant == "paper" else 512)
