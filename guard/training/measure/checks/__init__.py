"""Check the result: is the arithmetic right, and does the model learn? With or without FP8."""
