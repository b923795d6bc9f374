"""Checks that a trained actor can run in another environment."""

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.errors import UserError


def check_compatibility(actor: Actor, dims: Dims, group: str) -> None:
    """Raise UserError unless `actor` accepts the sizes `dims` that an environment gives `group`."""
    subject = f"The policy of group {group!r}"
    if (expected := _describe_spaces(actor.dims)) != (actual := _describe_spaces(dims)):
        raise UserError(f"{subject} was trained on {expected}, but this environment has {actual}.")
    if not set(actor.images) <= set(dims.images):
        shapes = ", ".join(str(image.shape) for image in actor.images)
        raise UserError(f"{subject} needs images of shape {shapes}.")
    if actor.dims.agents != dims.agents and not actor.supports_any_team_size:
        raise UserError(
            f"{subject} was trained on {actor.dims.agents} agents and cannot control "
            f"{dims.agents}. That requires shared parameters and observe_agent_id=false."
        )


def _describe_spaces(dims: Dims) -> str:
    return f"observations of size {dims.obs} and {dims.action_layout}"
