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
    config = recipes.text(variant, length=1024 if variant == "paper" else 512)
    if variant == "paper":
        return config

    # In tokens, so that evaluation takes the same time and memory at any length.
    sizes = (2**11, 2**11, 2**13) if variant == "smoke" else (2**14, 2**15, 2**19)
    length = config.task.get_oneway_ref("length")
    batch, valid, test = ((length + (tokens - 1)) // length for tokens in sizes)
    config.eval.update(batch_size=batch, valid_sequences=valid, test_sequences=test)
    return config
