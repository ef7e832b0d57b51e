"""The daemon: metrics, the live page, GPU health and notifications, from a process without torch."""
