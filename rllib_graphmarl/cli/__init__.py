"""The `graphmarl` command."""
