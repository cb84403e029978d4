"""Chooses the axis that each dimension of the mesh cuts, and moves one call's arrays to and from that layout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from unifops.splitting.axes import Axes, Names, Span
from unifops.splitting.timeline import Piece
from unifops_torch.sharding.ties import Ties


class Plan:
    """`cuts` has an axis for each dimension of the mesh, or None where every process does the same work.

    The first argument that is sharded on a dimension decides. If the op cannot be cut there, it is cut by heads or not
    at all, and the results go back to what was `asked`.
    """

    def __init__(self, op: str, axes: Axes, sharded: Mapping[str, DTensor], allowed: Sequence[str]) -> None:
        self.op, self.axes, self._ties = op, axes, Ties()
        (first, leader), *others = sharded.items()
        self.mesh: DeviceMesh = leader.device_mesh
        for path, tensor in others:
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"{op}: {path} must be on the mesh of {first}, {self.mesh}, got {tensor.device_mesh}")
        if (coordinate := self.mesh.get_coordinate()) is None:
            raise ValueError(f"{op}: this process must be in the mesh of {first}, got {self.mesh}")
        self.coordinate = coordinate
        self.cuts: list[str | None] = []
        self.asked: list[str | None] = []
        for along in range(self.mesh.ndim):
            found = [_axis_cut(axes.arguments.get(path), each.placements[along]) for path, each in sharded.items()]
            asked = next((axis for axis in found if axis is not None), None)
            self.asked.append(asked)
            self.cuts.append(None)
            for axis in () if asked is None else (axes.fine(asked), "heads"):
                self.cuts[along] = axis
                if axis in allowed and self._works(axis):
                    break
                self.cuts[along] = None

    def parts(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """This process's part of each argument."""
        parts = {path: self._part(path, value) for path, value in arrays.items()}
        if self.axes.differentiable:
            learning = {path: part for path, part in parts.items() if isinstance(part, Tensor) and part.requires_grad}
            parts |= dict(zip(learning, self._ties.enter(list(learning.values())), strict=True))
        return parts

    def _part(self, path: str, value: Any) -> Any:
        """What all processes hold is sliced, and gets a partial gradient."""
        names = self.axes.arguments.get(path, ())
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and value.requires_grad:
            value = DTensor.from_local(value, self.mesh, [Replicate()] * self.mesh.ndim)  # which sums that gradient
        targets: list[Placement] = [Replicate()] * self.mesh.ndim
        slices, shape = [slice(None)] * len(names), list(value.shape)
        for at, name in enumerate(names):
            if cutting := self._cutting(name):
                start, stop = self._own_span(name)
                shape[at] = stop - start
                apart = isinstance(value, DTensor) and not all(value.placements[i].is_replicate() for i in cutting)
                if apart and self._is_chunked(name):
                    targets = [Shard(at) if along in cutting else each for along, each in enumerate(targets)]
                else:
                    slices[at] = slice(start, stop)
        if isinstance(value, DTensor):
            value = _redistributed(value, targets)
            pairs = zip(self.cuts, targets, strict=True)
            value = value.to_local(
                grad_placements=[Partial() if cut and to.is_replicate() else to for cut, to in pairs]
            )
        if any(each.stop is not None for each in slices):
            value = value[tuple(slices)]
        if list(value.shape) != shape:
            expected = f"{tuple(shape)} in this process, as torch.chunk would cut it"
            raise ValueError(f"{self.op}: the shard of {path} must be {expected}, got {tuple(value.shape)}")
        return value

    def whole(self, names: Names, local: Tensor) -> DTensor:
        """The result of which this is a part."""
        placements: list[Placement] = []
        copies = 1
        for along, cut in enumerate(self.cuts):
            at = next((at for at, name in enumerate(names) if self.axes.fine(name) == cut), None)
            if at is not None and self._is_chunked(names[at]):
                placements.append(Shard(at))
            elif cut is not None and cut == self.axes.summed:
                placements.append(Partial())
            else:
                placements.append(Replicate())
                copies *= self.mesh.size(along) if cut else 1
        local = self._ties.leave(local.contiguous(), copies)
        shape = [self.axes.sizes[name] if self._cutting(name) else local.shape[at] for at, name in enumerate(names)]
        strides = tuple(math.prod([max(size, 1) for size in shape[at + 1 :]]) for at in range(len(shape)))
        result = DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=strides)

        wanted = list(placements)
        for along, (asked, cut) in enumerate(zip(self.asked, self.cuts, strict=True)):
            if asked is not None and self.axes.fine(asked) != cut:
                at = next((at for at, name in enumerate(names) if self.axes.fine(name) == self.axes.fine(asked)), None)
                wanted[along] = wanted[along] if at is None or names[at] in self.axes.groups else Shard(at)
        return _redistributed(result, wanted)

    def count(self, axis: str) -> int:
        """Into how many parts an axis is cut."""
        return math.prod([self.mesh.size(along) for along in self._cutting(axis)])

    def rank(self, axis: str) -> int:
        """How many parts of an axis come before this process's."""
        rank = 0
        for along in self._cutting(axis):
            rank = rank * self.mesh.size(along) + self.coordinate[along]
        return rank

    def piece(self) -> Piece:
        return Piece(self.rank("time"), self._own_span("time")[0], self.axes.sizes["time"], self._gather_along_time)

    def _gather_along_time(self, summary: Tensor) -> Tensor:
        gathered: Tensor = self._ties.leave(summary)[None]
        for along in reversed(self._cutting("time")):
            placements = [Shard(0) if each == along else Replicate() for each in range(self.mesh.ndim)]
            gradients = [Partial() if each == along else Replicate() for each in range(self.mesh.ndim)]
            gathered = DTensor.from_local(gathered, self.mesh, placements).full_tensor(grad_placements=gradients)
        return self._ties.enter([gathered])[0] if gathered.requires_grad else gathered

    def _cutting(self, name: str) -> list[int]:
        return [along for along, cut in enumerate(self.cuts) if cut == self.axes.fine(name)]

    def _chunks(self, name: str) -> list[Span]:
        """How a DTensor would cut this axis."""
        spans = [(0, self.axes.sizes[name])]
        for along in self._cutting(name):
            spans = [part for span in spans for part in _chunk(span, self.mesh.size(along))]
        return spans

    def _spans(self, name: str) -> list[Span]:
        """What each process needs of this axis."""
        spans = self._chunks(self.axes.fine(name))
        return [self.axes.groups[name].covering(span) for span in spans] if name in self.axes.groups else spans

    def _own_span(self, name: str) -> Span:
        return self._spans(name)[self.rank(name)]

    def _is_chunked(self, name: str) -> bool:
        return name not in self.axes.groups or self._spans(name) == self._chunks(name)

    def _works(self, axis: str) -> bool:
        """Whether the op can take the parts, and its results can be DTensors: sharded, or the same everywhere."""
        if axis not in self.axes.sizes or not self.axes.can_cut(axis, self._chunks(axis)):
            return False
        coarse = [name for names in self.axes.results for name in names if name != axis == self.axes.fine(name)]
        return all(self._is_chunked(name) or self.axes.sizes[name] == 1 for name in coarse)


def _axis_cut(names: Names | None, placement: Placement) -> str | None:
    # Not a subclass, which may cut in another pattern.
    return names[placement.dim] if names and type(placement) is Shard else None


def _chunk(span: Span, count: int) -> list[Span]:
    start, stop = span
    size = (stop - start + count - 1) // count
    return [(min(start + at * size, stop), min(start + (at + 1) * size, stop)) for at in range(count)]


def _redistributed(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if list(tensor.placements) == placements:
        return tensor
    if not (tensor.is_floating_point() and tensor.dtype.itemsize == 1):
        return tensor.redistribute(placements=placements)
    return _viewed(_viewed(tensor, torch.uint8).redistribute(placements=placements), tensor.dtype)  # gloo has no float8


def _viewed(tensor: DTensor, dtype: torch.dtype) -> DTensor:
    local, mesh = tensor.to_local().view(dtype), tensor.device_mesh
    return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
