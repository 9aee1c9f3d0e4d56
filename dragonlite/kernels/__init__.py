"""The kernel language, and every kernel that is written once for both processors."""
