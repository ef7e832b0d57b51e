"""Judge: what the rules make of those facts, and what reruns find out about them."""
