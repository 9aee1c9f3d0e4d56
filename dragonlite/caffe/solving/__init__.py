"""Caffe's solvers: their settings, schedule, snapshots and log."""
