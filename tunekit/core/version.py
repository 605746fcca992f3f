"""The one place that holds tunekit's version."""

VERSION = "0.1.0"
