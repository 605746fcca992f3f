"""Every use of a private name of Triton or torch."""
