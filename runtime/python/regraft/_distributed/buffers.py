"""Keeps the ranks' buffers alike, as one model has only one of each."""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import MeshInfo
from regraft._distributed.placement import stamp

_SHARING = CollectiveFingerprint("the sharing of the buffers that forward has written")


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{key}".lstrip("."): buffer
        for path, module in model.named_modules()
        for key, buffer in private.own_persistent_buffers(module).items()
    }


def has_running_statistics(module: nn.Module) -> bool:
    return "running_mean" in dict(module.named_buffers(recurse=False))


def average_statistics(mesh_info: MeshInfo, model: nn.Module) -> None:
    """Also those of forward passes that no backward pass has followed."""
    if names := _running_statistics(model):
        with mesh_info.checker.running(
            CollectiveFingerprint(*(f"averaging the buffer {name}" for name in names))
        ):
            _average(mesh_info, [model.get_buffer(name).data for name in names])


def _running_statistics(model: nn.Module) -> dict[str, nn.Module]:
    """Each with its norm."""
    return {
        f"{path}.{key}".lstrip("."): module
        for path, module in model.named_modules()
        if has_running_statistics(module)
        for key, buffer in private.own_persistent_buffers(module).items()
        if buffer.is_floating_point() and not isinstance(buffer, DTensor)
    }


def _average(mesh_info: MeshInfo, tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        flat = torch.cat([t.flatten().to(mesh_info.device, torch.float64) for t in tensors])
        mean = mesh_info.comm.all_reduce(flat, True, "all")
        for tensor, part in zip(tensors, mean.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


class Buffers:
    """A norm's running statistics become their mean over the ranks. Any other persistent buffer
    that a rank has written becomes the first rank's."""

    def __init__(self, mesh_info: MeshInfo, model: Callable[[], nn.Module | None]) -> None:
        self._mesh_info, self._model = mesh_info, model
        own = model()
        self._stamps = self._read_stamps({} if own is None else persistent_buffers(own))
        self.due = False
        """Whether all ranks have run a training forward since they last shared them."""

    def share(self) -> None:
        model, due, self.due = self._model(), self.due, False
        if model is None or not due or not (buffers := persistent_buffers(model)):
            return
        buffers = {name: b for name, b in buffers.items() if not isinstance(b, DTensor)}
        statistics = _running_statistics(model)
        stamps = self._read_stamps(buffers)
        # PyTorch does not count the writes of a norm's kernel.
        names = self._agree(
            {
                name: (buffer.dtype, buffer.shape)
                for name, buffer in buffers.items()
                if stamps[name] != self._stamps.get(name)
                or (name in statistics and statistics[name].training)
            },
            buffers,
        )
        if names:
            with self._mesh_info.checker.running(
                CollectiveFingerprint(*(f"sharing the buffer {n}" for n in names))
            ):
                _average(
                    self._mesh_info, [buffers[name].data for name in names if name in statistics]
                )
                self._take_first([buffers[name].data for name in names if name not in statistics])
        self._stamps = stamps

    def _agree(self, written: dict[str, object], buffers: dict[str, torch.Tensor]) -> list[str]:
        """Those that any rank has written. One that has other sizes on another rank is its own."""
        checker, digest = self._mesh_info.checker, zlib.crc32(str(written).encode())
        if (checker.post(_SHARING, [digest]).by_rank() == digest).all():
            return list(written)
        forms = {name: (buffer.dtype, buffer.shape) for name, buffer in buffers.items()}
        everyone = checker.collect("the list of written buffers", (list(written), forms))
        names = sorted({name for theirs, _ in everyone for name in theirs})
        return [n for n in names if len({theirs.get(n) for _, theirs in everyone}) == 1]

    def _take_first(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors:
            device = self._mesh_info.device
            flat = torch.cat([t.flatten().to(device).view(torch.uint8) for t in tensors])
            first = self._mesh_info.comm.all_reduce(
                flat * self._mesh_info.checker.is_first(), False, "all"
            )
            for tensor, part in zip(tensors, first.split([t.nbytes for t in tensors]), strict=True):
                tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    @staticmethod
    def _read_stamps(buffers: dict[str, torch.Tensor]) -> dict[str, object]:
        return {name: (buffer.data_ptr(), stamp(buffer)) for name, buffer in buffers.items()}
