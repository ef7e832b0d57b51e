"""This folder goes on the script's PYTHONPATH, so it must hold nothing but `sitecustomize`."""
