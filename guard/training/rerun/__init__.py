"""Run passes that are no part of training, and leave no trace of them."""
