"""Communication blocks, which exchange features between the agents of a group.

- `base`: the `Communication` base class. Built-in names are in `utils/registry.py`.
- `graph_layers`: mean, multi-head and dilated attention over neighbor lists.
- `bidirectional`: BiCNet's GRU over the agents. `clusters`: MACDDPG's attention within clusters.
"""
