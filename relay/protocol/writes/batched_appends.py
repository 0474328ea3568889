"""The appends of many sessions in one HTTP request, as a `Publisher` or a worker sends them to a relay."""

import contextlib
import math
from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Raw, Struct, field

from relay.protocol import frames, jsontext, notes, turns
from relay.protocol.errors import RelayError, public_message
from relay.protocol.frames import Limits
from relay.protocol.names import check_name
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.schema import JsonObject, Name, Offset, Turn, described_as, doc
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import batches
from relay.protocol.writes.appends import Ack, Retries, Writer

MAX_APPENDS = 1000
_SPLIT_AT_ONCE_BYTES = 64 * 1024
_SmallOffset = Annotated[Offset, Meta(le=MAX_OFFSET)]
_NULL = Raw(b"null")


class Append(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    session_id: Name
    writer: Annotated[
        str,
        Meta(pattern=r"^[0-9A-Za-z_-]{1,64}$(?!\n)"),
        doc("A random id under which the frames are numbered. It also holds the lease, so keep it secret."),
    ]
    number: Annotated[
        int,
        Meta(ge=1, le=10**13),
        doc("That of the first frame, counted from 1. With no frames, that of the next."),
    ] = 1
    frames: Annotated[Raw, described_as(list[JsonObject])] = field(default_factory=Raw)
    turn: Annotated[Turn | None, doc("Append only while this turn is open.")] = None
    lease: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)] | None,
        doc("Seconds to hold the turn from now. By default the relay's `--lease` with `turn`, and else 0."),
    ] = None
    received: Annotated[_SmallOffset, doc("That of the last result. Only later answers are returned.")] = 0
    resume_token: Annotated[_SmallOffset, doc("For a worker: that of the poll's turn.")] = 0
    suspend: Annotated[
        float,
        Meta(ge=0, le=1e12),
        doc("For a worker whose last frame is a request: suspend the turn for up to so many seconds."),
    ] = 0
    hole: Annotated[bool, doc("The frames before `number` that the log lacks will never come.")] = False
    leaving: Annotated[bool, doc("The writer will send nothing more, so the log can forget it.")] = False
    retries: Annotated[
        Retries | None, doc("For a worker's claim: let another take over if this is lost.")
    ] = None

    @classmethod
    def of(cls, session: str, batch: Sequence[MarkedFrame], turn: int | None, writer: Writer) -> Self:
        note = batch[-1].note if batch else None
        return cls(
            session,
            writer.id,
            writer.number,
            Raw(b"[%b]" % b",".join([frame.data for frame in batch])),
            turn,
            writer.lease,
            writer.received,
            writer.resume_token,
            note.suspend_ms / 1000 if note else 0,
            writer.hole,
            writer.leaving,
            writer.retries,
        )

    def parse_frames(self, limits: Limits, max_frames: int) -> list[MarkedFrame]:
        check_name(self.session_id)
        if (text := bytes(self.frames) or b"[]")[0] != ord("["):
            raise RelayError("bad_request", '"frames" must be an array')
        if len(text) < _SPLIT_AT_ONCE_BYTES and len(items := jsontext.items(text)) <= max_frames:
            batch = [frames.parse(bytes(item), limits) for item in items]
        else:  # This is slower, and refuses a huge array before it has made an object for each item.
            batch = batches.parse_body(text, limits, max_frames)
        if self.suspend:
            if not batch or batch[-1].mark != turns.ASK:
                raise RelayError("bad_request", 'with "suspend", the last frame must be a request')
            batch[-1].note = notes.of_suspension(batch[-1].data, math.ceil(self.suspend * 1000))
        return batch

    def as_writer(self, name: str, default_lease: float) -> Writer:
        lease = self.lease if self.lease is not None else default_lease if self.turn else 0
        return Writer(
            self.writer,
            name,
            self.number,
            lease,
            self.hole,
            self.received,
            self.leaving,
            self.resume_token,
            self.retries,
        )


class Appends(Struct, omit_defaults=True, forbid_unknown_fields=True):
    appends: Annotated[list[Append], Meta(max_length=MAX_APPENDS)]
    name: Annotated[
        str, Meta(max_length=200), doc("For a publisher: what other writers are told while it holds a turn.")
    ] = ""
    hosts: Annotated[
        bool,
        doc("For a worker: its claims also let it use the sessions between turns, until another's claim."),
    ] = False


class AppendError(Struct):
    code: Annotated[str, doc("As in a problem document.")]
    detail: str


class AppendResult(Struct, rename="camel", omit_defaults=True, gc=False):
    """A member is left out if it is 0, false or empty."""

    error: Annotated[AppendError | None, doc("The append was refused. The others are not affected.")] = None
    expected: Annotated[
        int, doc("Nothing was stored, because the log lacks the writer's frames from this number on.")
    ] = 0
    offset: Annotated[Offset, doc("The session's last offset.")] = 0
    turn: Annotated[Turn | None, doc("The turn that is open after the append.")] = None
    prompt_id: Annotated[
        Raw, described_as(str | int | None), doc("The JSON-RPC id that the turn's ending must have.")
    ] = field(default_factory=lambda: _NULL)
    prompt: Annotated[
        Raw,
        described_as(JsonObject | None),
        doc(
            "For a worker's claim: the `params` of the turn's prompt, unless the worker has to ask for those."
        ),
    ] = field(default_factory=lambda: _NULL)
    cancelled: Annotated[bool, doc("A client has cancelled the turn.")] = False
    answers: Annotated[
        list[Annotated[Raw, described_as(JsonObject)]], doc("The responses to the writer's requests.")
    ] = []
    received: Annotated[Offset, doc("The offset of the last of those.")] = 0
    retention: Annotated[float, doc("Seconds for which the session is kept from now.")] = 0

    @classmethod
    def of(cls, ack: Ack) -> Self:
        result = cls(
            None, ack.expected, ack.offset, ack.turn, cancelled=ack.cancelled, retention=ack.retention
        )
        if ack.prompt_id:
            result.prompt_id = Raw(ack.prompt_id)
        if ack.prompt:
            # Half of a surrogate pair needs a laxer encoder, which can fail on other values. This response is
            # for other users' turns too, so the worker has to ask for such a prompt.
            with contextlib.suppress(UnicodeEncodeError):
                result.prompt = Raw(jsontext.strict_dumps(ack.prompt))
        if ack.received:
            result.answers, result.received = [Raw(reply) for reply in ack.replies], ack.received
        return result

    @classmethod
    def refusal(cls, error: RelayError) -> Self:
        return cls(AppendError(error.code, public_message(error)))

    def as_ack(self) -> Ack:
        """Raises the append's error, if it has one."""
        if self.error:
            raise RelayError(self.error.code, self.error.detail)
        prompt_id = "" if self.prompt_id == _NULL else bytes(self.prompt_id).decode()
        answers = [bytes(answer).decode() for answer in self.answers]
        ack = Ack(self.offset, self.turn, self.cancelled, prompt_id, answers, self.received)
        ack.retention, ack.expected = self.retention, self.expected
        if self.prompt != _NULL:
            ack.prompt = jsontext.loads(bytes(self.prompt))
        return ack


class AppendResults(Struct):
    results: Annotated[list[AppendResult], doc("One for each append, in the same order.")]


_decode_appends = jsontext.decoder(Appends)
decode_results = jsontext.decoder(AppendResults)


def parse_appends(body: bytes) -> Appends:
    try:
        return _decode_appends(jsontext.without_bom(body))
    except RecursionError:
        raise RelayError("invalid_frame", "a frame is nested too deeply (--max-depth)") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RelayError("bad_request", f"the body is wrong: {error}") from None
