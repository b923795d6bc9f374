"""Detection of numbers that YAML parses differently from what their author likely meant."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import yaml

from rllib_graphmarl.utils.errors import UserError

MISREAD_SCALARS = {
    r"[-+]?0+[1-7][0-7_]+": "YAML reads {} as octal. Write it without the leading 0, or in quotes",
    r"[-+]?([1-9][\d_]*(:[0-5]?\d)+|\d[\d_]*(:[0-5]?\d)+\.[\d_]*)": (
        "YAML reads {} as a base-60 number. Write a plain number, or put text in quotes"
    ),
}
DECIMAL_COMMA = (
    "{} is ambiguous. Write one number with a decimal point and no thousands separator, "
    "or put a space after the comma between two numbers"
)


def reject_ambiguous_numbers(document: str | bytes, source: str) -> None:
    """Raise a `UserError` for an octal or base-60 number, or for a comma inside a number.

    Args:
        document: A YAML file's content as bytes, or one command-line value as text.
        source: The file or key that the error names.
    """
    for node, message in _find_ambiguous_numbers(yaml.compose(document, yaml.SafeLoader), set()):
        line = f", line {node.start_mark.line + 1}" if isinstance(document, bytes) else ""
        raise UserError(f"{source}{line}: {message}.")


def _find_ambiguous_numbers(
    node: yaml.Node | None, visited: set[int]
) -> Iterator[tuple[yaml.Node, str]]:
    if node is None or id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        for pattern, message in MISREAD_SCALARS.items():
            if _is_matching_scalar(node, pattern):
                yield node, message.format(node.value)
        return
    is_mapping = isinstance(node, yaml.MappingNode)
    children = [child for pair in node.value for child in pair] if is_mapping else node.value
    yield from _find_decimal_commas(children)
    for child in children:
        yield from _find_ambiguous_numbers(child, visited)


def _find_decimal_commas(nodes: Sequence[yaml.Node]) -> Iterator[tuple[yaml.Node, str]]:
    """`[0,001]` has a leading zero, and `[0,5, 0,9]` has commas with and without a space."""
    gaps = [right.start_mark.index - left.end_mark.index for left, right in pairwise(nodes)]
    fraction = r"\d+([eE][-+]?\d+)?" if max(gaps, default=0) > 1 else r"0\d+"
    for (left, right), gap in zip(pairwise(nodes), gaps, strict=True):
        is_joined = gap == 1 and _is_matching_scalar(left, r"[-+]?\d+")
        if is_joined and _is_matching_scalar(right, fraction):
            yield left, DECIMAL_COMMA.format(f"{left.value},{right.value}")


def _is_matching_scalar(node: yaml.Node, pattern: str) -> bool:
    is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
    return is_plain and re.fullmatch(pattern, node.value) is not None
