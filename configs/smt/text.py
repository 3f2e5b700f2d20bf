"""Next-token prediction on your own text, with any tokenizer, by SMT then DMT.

    srwm-smt train --config=smt/text --config.task.path=books/ --workdir=runs/books
    srwm-smt train --config=smt/text --config.task.path=posts.jsonl.gz \
        --config.task.tokenizer=openai-community/gpt2 --workdir=runs/posts

docs/data.md describes the files and the tokenizers.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"smt/tinystories:{variant}")
    config.task.prompt = "The"
    length = config.task.get_oneway_ref("length")

    def sequences(tokens: int) -> int:
        """So that evaluation takes the same time and memory at any length."""
        return (length + (tokens - 1)) // length

    if variant != "paper":
        held_out = 2**11 if variant == "smoke" else 2**15
        config.eval.update(batch_size=sequences(2**11 if variant == "smoke" else 2**14))
        config.eval.update(
            valid_sequences=sequences(held_out), test_sequences=sequences(4 * held_out)
        )
    return config
