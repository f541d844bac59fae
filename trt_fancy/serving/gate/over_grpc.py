"""The gate for gRPC. Messages pass as bytes, and every kind of call as a pair of streams."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from trt_fancy.serving.gate import LARGEST, why_absurd

_SHAPES_OF_A_REQUEST = """
name: "gate.proto" syntax: "proto3"
message_type { name: "Input"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "shape" number: 3 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type { name: "Request"
  field { name: "inputs" number: 5 type: TYPE_MESSAGE type_name: ".Input" label: LABEL_REPEATED } }
"""
_Request = message_factory.GetMessages(
    [text_format.Parse(_SHAPES_OF_A_REQUEST, descriptor_pb2.FileDescriptorProto())]
)["Request"]
_OPTIONS = [(f"grpc.max_{way}_message_length", LARGEST) for way in ("send", "receive")]


def _harmless(message: bytes) -> bytes:
    """Replaces an absurd shape by one that Triton refuses itself, so that a stream goes on."""
    try:
        request = _Request.FromString(message)
    except DecodeError:  # nor can Triton read it
        return message
    absurd = [tensor for tensor in request.inputs if why_absurd(tensor.name, tensor.shape)]
    for tensor in absurd:
        tensor.shape[:] = [LARGEST + 1]
    return request.SerializeToString() if absurd else message


class _Relay(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    def service(self, details: Any) -> Any:
        method = details.method

        async def admitted(requests: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            async for message in requests:
                yield _harmless(message) if method.endswith("Infer") else message

        async def relay(requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
            call = self._channel.stream_stream(method)(
                admitted(requests),
                timeout=context.time_remaining(),
                metadata=tuple(context.invocation_metadata()),
            )
            try:
                async for answer in call:
                    yield answer
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details())
            finally:
                call.cancel()

        return grpc.stream_stream_rpc_method_handler(relay)


@asynccontextmanager
async def relaying(address: str, port: int, drain_seconds: int) -> AsyncIterator[None]:
    """Relays calls from `address`, which several processes may share, to Triton's `port`."""
    soon = [(f"grpc.{end}_reconnect_backoff_ms", 100) for end in ("initial", "max")]
    soon.append(("grpc.enable_http_proxy", 0))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [*_OPTIONS, *soon]) as channel:
        server = grpc.aio.server(handlers=[_Relay(channel)], options=_OPTIONS)
        server.add_insecure_port(address)
        await server.start()
        try:
            yield
        finally:
            await server.stop(drain_seconds)
