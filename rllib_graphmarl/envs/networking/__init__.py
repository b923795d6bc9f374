"""Packet routing."""
