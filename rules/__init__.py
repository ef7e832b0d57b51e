"""The rule language, its engine and the packs. Numbers in, verdicts out."""
