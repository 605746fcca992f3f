"""From a call's tensors to a config, and from a config to a fast launch."""
