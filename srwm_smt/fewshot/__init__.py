"""Few-shot classification, with labels that come with their images or one step late."""
