"""The one training loop and what it rests on. Nothing here knows a training method."""
