"""The commands of `kenian`. Each defers its imports, to keep `--help` fast."""
