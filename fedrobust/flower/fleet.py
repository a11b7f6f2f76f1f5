"""Build and read the requests of Flower's Fleet API, as far as a member's node needs it.

A node activates itself, sends heartbeats, pulls tasks and pushes replies. Each request is a
protobuf body, posted to one of the routes below with headers that the node has signed.

A message carries one frame, which is fedrobust's own bytes, or a reference to a frame. So a node
needs neither the routes that fetch an app nor Flower's object store, in which any node could delete
another's upload or hold up a reader.
"""

import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from google.protobuf.message import DecodeError

from fedrobust.errors import RefusedError

# Routes
ACTIVATE = "/v1/fleet/activate-node"
DEACTIVATE = "/v1/fleet/deactivate-node"
HEARTBEAT = "/v1/fleet/send-node-heartbeat"
PULL = "/v1/fleet/pull-messages"
PUSH = "/v1/fleet/push-messages"

MEDIA_HEADERS = {"content-type": "application/protobuf", "accept": "application/protobuf"}
"""The headers that every request needs."""

# The names of the headers that authenticate a node
KEY_HEADER = "flwr-public-key"
TIMESTAMP_HEADER = "flwr-timestamp"
SIGNATURE_HEADER = "flwr-signature"

SUPERLINK = 1
"""The node id that stands for the SuperLink itself."""

_ECDSA = ec.ECDSA(hashes.SHA256())
_MAX_HEARTBEAT_SECONDS = 1800
_TASK_TTL_SECONDS = 365 * 86400
_REPLY_TTL_SECONDS = 3600

# How far a node's clock may be out. These are the SuperLink's own limits.
_MAX_SECONDS_AHEAD = 5
_MAX_SECONDS_BEHIND = 300


def public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    """A node's public key in the form by which Flower knows it."""
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def key_header(key: ec.EllipticCurvePublicKey) -> str:
    """The value of the ``KEY_HEADER`` header for a node's public key."""
    return b64encode(public_pem(key)).decode()


def credentials(key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    """The headers that authenticate a request: the node's key, the time, and that time signed."""
    timestamp = datetime.now(UTC).isoformat()
    signature = b64encode(key.sign(timestamp.encode(), _ECDSA)).decode()
    return {
        KEY_HEADER: key_header(key.public_key()),
        TIMESTAMP_HEADER: timestamp,
        SIGNATURE_HEADER: signature,
    }


def check_credentials(headers: Mapping[str, str], key: ec.EllipticCurvePublicKey) -> None:
    """Raise ``RefusedError`` unless ``headers`` hold a recent time that ``key`` has signed."""
    try:
        timestamp = headers[TIMESTAMP_HEADER]
        signature = b64decode(headers[SIGNATURE_HEADER], validate=True)
        age = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
        key.verify(signature, timestamp.encode(), _ECDSA)
    except (InvalidSignature, KeyError, ValueError, TypeError, OverflowError):
        raise RefusedError("the request is not signed by the node's key") from None
    if not -_MAX_SECONDS_AHEAD < age < _MAX_SECONDS_BEHIND:
        raise RefusedError(f"the node's clock is {abs(age):.0f} s out. Set it by NTP")


def request_body(route: str, node: int, key: ec.EllipticCurvePublicKey) -> bytes:
    """Build the body of a node's request to any route but ``PUSH``."""
    sender = node_pb2.Node(node_id=node)
    bodies: dict[str, Any] = {
        ACTIVATE: fleet_pb2.ActivateNodeRequest(
            public_key=public_pem(key), heartbeat_interval=_MAX_HEARTBEAT_SECONDS
        ),
        DEACTIVATE: fleet_pb2.DeactivateNodeRequest(node_id=node),
        HEARTBEAT: heartbeat_pb2.SendNodeHeartbeatRequest(
            node=sender, heartbeat_interval=_MAX_HEARTBEAT_SECONDS
        ),
        PULL: fleet_pb2.PullMessagesRequest(node=sender),
    }
    return bodies[route].SerializeToString()


def reply_body(run: int, node: int, frame: bytes, task: str) -> bytes:
    """Build the body of a ``PUSH`` request, which answers the message whose id is ``task``."""
    message = build_message(run, node, SUPERLINK, frame, reply_to=task)
    return fleet_pb2.PushMessagesRequest(
        node=node_pb2.Node(node_id=node),
        messages_list=[message],
        message_object_trees=[object_tree(message)],
    ).SerializeToString()


def build_message(
    run: int, source: int, target: int, frame: bytes, reply_to: str = ""
) -> message_pb2.Message:
    """Wrap ``frame`` in a Flower message with a new id. Without ``reply_to``, it is a task."""
    message = message_pb2.Message()
    message.metadata.MergeFrom(
        message_pb2.Metadata(
            run_id=run,
            message_id=secrets.token_hex(32),
            src_node_id=source,
            dst_node_id=target,
            reply_to_message_id=reply_to,
            ttl=_REPLY_TTL_SECONDS if reply_to else _TASK_TTL_SECONDS,
            message_type="train",
            created_at=time.time(),
        )
    )
    record = message.content.items.add(key="fedrobust").config_record
    record.items.add(key="frame").value.bytes = frame
    return message


def object_tree(message: message_pb2.Message) -> message_pb2.ObjectTree:
    """The list of stored objects that Flower wants with a message. It names only the message."""
    return message_pb2.ObjectTree(object_id=message.metadata.message_id)


def frame_of(sent: message_pb2.Message) -> bytes:
    """The frame in an untrusted message, or empty bytes if it has none."""
    if not sent.content.items:
        return b""
    entries = sent.content.items[0].config_record.items
    return entries[0].value.bytes if entries else b""


def node_id(answer: bytes) -> int:
    """The id that the SuperLink gives a node in its answer to ``ACTIVATE``."""
    return fleet_pb2.ActivateNodeResponse.FromString(answer).node_id


def first_message(route: str, body: bytes) -> message_pb2.Message | None:
    """The first message, if any, in an untrusted answer to ``PULL`` or request to ``PUSH``."""
    body_type = fleet_pb2.PullMessagesResponse if route == PULL else fleet_pb2.PushMessagesRequest
    try:
        messages = body_type.FromString(body).messages_list
    except DecodeError:
        raise RefusedError("the body is not a Flower message") from None
    return messages[0] if messages else None
