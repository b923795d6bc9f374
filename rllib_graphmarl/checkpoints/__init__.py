"""Stored formats: checkpoints, and the migrations of every older file."""
