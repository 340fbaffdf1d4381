"""Reading and writing models, with their external data."""

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, defs

from regraft._onnx.dialect import STANDARD_DOMAINS
from regraft._support.errors import Error
from regraft._support.files import replacing, write_atomically

LARGEST_FILE = 2**31 - 1
"""Protobuf's limit."""
_LEAST_EXTERNAL = 1024  # bytes
_ALIGNMENT = 4096
_CHUNK = 2**24
_LFS_POINTER = b"version https://git-lfs"


class _Extent(NamedTuple):
    path: Path
    offset: int
    length: int


class ModelFile:
    """A model whose external data has been found, but stays on disk until it is needed."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.proto, self._size = _parse(self.path)
        self.opset = _opset(self.proto)
        if self.proto.training_info:
            raise Error("the model has training information, which rewriting would leave behind")
        self._data = {self._extent(t).path for t in _tensors(self.proto) if _is_external(t)}

    def loaded(self, tensor: TensorProto) -> TensorProto:
        """The tensor, or a copy that holds its data itself."""
        if not _is_external(tensor):
            return tensor
        data = b"".join(self._chunks(tensor))
        return TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
        )

    def write(self, model: ModelProto, path: str, added: int) -> None:
        """Writes a model that was made from this one, and has `added` bytes of new weights."""
        target = Path(path)
        if not self._data and (self._size + added < LARGEST_FILE or _fits(model)):
            write_atomically(target, model.SerializeToString())
            return
        beside = target.with_name(f"{target.name}.data")
        if beside.resolve() in self._data and target.resolve() != self.path.resolve():
            raise Error(f"its data would overwrite {beside.name}, which {self.path} reads")
        # Both files are complete before either takes its place.
        with replacing(target) as file, replacing(beside) as data:
            for tensor in _tensors(model):
                if _is_external(tensor) or len(tensor.raw_data) >= _LEAST_EXTERNAL:
                    self._move(tensor, data, beside.name)
            file.write(model.SerializeToString())
            file.flush()
            os.fsync(file.fileno())

    def _move(self, tensor: TensorProto, data: BinaryIO, location: str) -> None:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        offset = data.tell()
        data.writelines(self._chunks(tensor) if _is_external(tensor) else [tensor.raw_data])
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = TensorProto.EXTERNAL
        entries = {"location": location, "offset": offset, "length": data.tell() - offset}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))

    def _chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        path, offset, length = self._extent(tensor)
        with path.open("rb") as file:
            file.seek(offset)
            for start in range(0, length, _CHUNK):
                yield file.read(min(_CHUNK, length - start))

    def _extent(self, tensor: TensorProto) -> _Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        said = f"the data of {tensor.name!r} is said to be in {location!r}"
        try:
            path = (self.path.parent / location).resolve()
            # In a model hub's cache, the model and its data are both links into one other folder.
            homes = (self.path.parent.resolve(), self.path.resolve().parent)
            if not any(path.is_relative_to(home) for home in homes):
                raise Error(f"{said}, which is outside the model's folder")
            size = _size_of(path)
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise Error(f"{said}: {getattr(error, 'strerror', None) or error}") from error
        if min(offset, length) < 0 or offset + length > size:
            raise Error(f"{said}, at bytes {offset} to {offset + length}, but that has {size}")
        return _Extent(path, offset, length)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _size_of(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(None, "it is no regular file")
    return status.st_size


def _parse(path: Path) -> tuple[ModelProto, int]:
    try:
        if (size := _size_of(path)) > LARGEST_FILE:
            raise Error(
                f"the file has {size} bytes, and a model at most {LARGEST_FILE}; "
                "a larger one keeps its weights as external data"
            )
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
        model = ModelProto.FromString(memoryview(content))
    except OSError as error:
        raise Error(f"cannot read the file: {error.strerror}") from error
    except DecodeError as error:
        if start == _LFS_POINTER:
            raise Error("this is a Git LFS pointer, and not the model itself") from error
        raise Error("this is no ONNX model, or it has been cut short or damaged") from error
    if not model.HasField("graph") or not model.opset_import:
        lacking = "opset" if model.HasField("graph") else "graph"
        raise Error(f"this model has no {lacking}, so it may have been cut short")
    return model, size


def _opset(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if max(versions, default=0) > (known := defs.onnx_opset_version()):
        raise Error(f"the model has opset {max(versions)}, and this onnx library knows {known}")
    return int(max(versions, default=0))


def _fits(model: ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in _tensors(model)) < LARGEST_FILE * 0.9


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _node_tensors(function.node)
        yield from (each.t for each in function.attribute_proto if each.HasField("t"))


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _sparse_tensors(graph.sparse_initializer)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield from _sparse_tensors([attribute.sparse_tensor])
            yield from attribute.tensors
            yield from _sparse_tensors(attribute.sparse_tensors)
        for graph in subgraphs(node):
            yield from _graph_tensors(graph)


def _sparse_tensors(tensors: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    for sparse in tensors:
        yield from (sparse.values, sparse.indices)
