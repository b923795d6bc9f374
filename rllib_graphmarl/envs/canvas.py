"""Headless rendering of environment frames."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rllib_graphmarl.data.time_step import PADDING_INDEX

BACKGROUND, BLACK, GRAY, LIGHT_GRAY = "#fafaf7", "#22262b", "#9aa0a6", "#dfe2e5"
BLUE, RED, GREEN, AMBER, EDGE_COLOR = "#2f6fde", "#d9463e", "#2e9e5b", "#f0a81c", "#a23bd0"
CLUSTER_COLORS = (EDGE_COLOR, AMBER, GREEN, RED, "#14a3b8", "#8a5a2b")
MAX_ATTENTION_WIDTH = 14
"""Line width in pixels for an attention weight of 1."""
MAX_SIDE_PIXELS = 640
OVERSAMPLING = 2

Point = Sequence[float] | np.ndarray
Points = Sequence[Point] | np.ndarray


class Canvas:
    """An image of a rectangular region. Coordinates and lengths are in world units, y upwards.

    Args:
        low: The region's lower left corner.
        high: The region's upper right corner.
    """

    def __init__(self, low: Point, high: Point) -> None:
        self.top_left = np.array([low[0], high[1]], float)
        extent = np.subtract(high, low)
        self.scale = OVERSAMPLING * MAX_SIDE_PIXELS / extent.max()
        # Video encoders require sides that are multiples of 16.
        width, height = (
            np.ceil(extent / extent.max() * MAX_SIDE_PIXELS / 16 - 1e-6) * 16 * OVERSAMPLING
        )
        self.image = Image.new("RGB", (int(width), int(height)), BACKGROUND)
        self._image_draw = ImageDraw.Draw(self.image)

    @classmethod
    def from_points(cls, points: np.ndarray, margin: float = 0.06) -> Canvas:
        """Return a square canvas containing all `[N, 2]` points; `margin` is a fraction of it."""
        low, high = points.min(0), points.max(0)
        half_side = (high - low).max() * (0.5 + margin)
        return cls((low + high) / 2 - half_side, (low + high) / 2 + half_side)

    def draw_circle(self, center: Point, radius: float, color: str) -> None:
        self._image_draw.circle(self._to_pixels(center), radius * self.scale, color)

    def draw_line(self, points: Points, color: str, width: float = 0) -> None:
        pixel_width = max(OVERSAMPLING, round(width * self.scale))
        self._image_draw.line(self._to_pixels(points), color, pixel_width, joint="curve")

    def draw_box(self, center: Point, size: Point, color: str, heading: float = 0) -> None:
        """Draw a rectangle of `size` (length, width), rotated by `heading` radians."""
        corners = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j])
        rotated = (corners.real * size[0] + 1j * corners.imag * size[1]) / 2 * np.exp(1j * heading)
        vertices = np.column_stack([rotated.real, rotated.imag]) + center
        self._image_draw.polygon(self._to_pixels(vertices), color)

    def draw_text(self, center: Point, text: str, height: float, color: str = BLACK) -> None:
        font = ImageFont.load_default(height * self.scale)
        x, y = self._to_pixels(center)
        self._image_draw.text((x, y), text, color, font, anchor="mm")

    def draw_graph(
        self, position: np.ndarray, neighbors: np.ndarray, color: str = EDGE_COLOR
    ) -> None:
        """Draw a line from each agent to each of its `[N, K]` neighbors."""
        for agent, slot in np.argwhere(neighbors != PADDING_INDEX):
            self.draw_line(position[[agent, neighbors[agent, slot]]], color)

    def draw_attention(
        self, position: np.ndarray, weights: Mapping[tuple[int, int], float]
    ) -> None:
        """Draw half of each (target, source) edge, with a width proportional to its weight."""
        for (target, source), weight in weights.items():
            endpoints = [position[target], (position[target] + position[source]) / 2]
            self.draw_line(
                endpoints, EDGE_COLOR, MAX_ATTENTION_WIDTH * weight * OVERSAMPLING / self.scale
            )

    def draw_clusters(self, position: np.ndarray, same_cluster: np.ndarray) -> None:
        """Draw each cluster of the `[N, N]` boolean matrix `same_cluster` in one color."""
        ring_radius, width = 16 * OVERSAMPLING, 3 * OVERSAMPLING
        for first_member in np.unique(same_cluster[same_cluster.sum(1) > 1].argmax(1)).tolist():
            color = CLUSTER_COLORS[first_member % len(CLUSTER_COLORS)]
            for member in (members := position[same_cluster[first_member]]):
                self.draw_line([member, members.mean(0)], color, width / self.scale)
                self._image_draw.circle(self._to_pixels(member), ring_radius, None, color, width)

    def to_array(self) -> np.ndarray:
        """Return the image as a `[height, width, 3]` uint8 array."""
        return np.array(self.image.reduce(OVERSAMPLING))

    def _to_pixels(self, points: Point | Points) -> list[float]:
        offsets = np.asarray(points, float) - self.top_left
        return (offsets * [self.scale, -self.scale]).ravel().tolist()
