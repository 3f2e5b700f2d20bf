"""The training loop and its parts. Nothing here depends on a training method."""
