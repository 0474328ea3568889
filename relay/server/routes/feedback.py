"""The routes that rate a turn, and take a rating back."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from relay.protocol.feedback import MAX_COMMENT_CHARS, Rating
from relay.protocol.schema import Turn, doc, keywords
from relay.server.routes.calls import Call
from relay.server.routes.parameters import turn_in_path
from relay.server.routes.router import WRITE_ERRORS, Returns, Router

_FEEDBACK = "/v1/sessions/{id}/turns/{turn}/feedback"
_TURN = {"turn": Annotated[Turn, Meta(examples=[1769479322828416])]}

router = Router()


class FeedbackBody(Struct, forbid_unknown_fields=True):
    rating: Rating
    comment: Annotated[Annotated[str, keywords(maxLength=MAX_COMMENT_CHARS)] | None, doc("Optional.")] = None


@router.route(
    "PUT",
    _FEEDBACK,
    "prompt",
    id="giveFeedback",
    tag="Talking back",
    summary="Rate a turn",
    description="A subject has one feedback for each turn, which this replaces. `/turns` shows it.",
    parameters=_TURN,
    example={"rating": -1, "comment": "The total is wrong."},
    responses={204: Returns("It is stored.")},
    errors=(
        *WRITE_ERRORS,
        ("unknown_turn", "the session has no such turn"),
        ("feedback_full", "the session has as much feedback as it may"),
        "redis_full",
    ),
)
async def give_feedback(call: Call, body: FeedbackBody) -> Response:
    await call.sessions.rate(call.session, turn_in_path(call), body.rating, body.comment)
    return Response(status_code=204)


@router.route(
    "DELETE",
    _FEEDBACK,
    "prompt",
    id="removeFeedback",
    tag="Talking back",
    summary="Take a rating back",
    parameters=_TURN,
    responses={204: Returns("The subject has no feedback on this turn.")},
    errors=WRITE_ERRORS,
)
async def remove_feedback(call: Call) -> Response:
    await call.sessions.rate(call.session, turn_in_path(call), None)
    return Response(status_code=204)
