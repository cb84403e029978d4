"""Small tables that stay on a GPU once they have been uploaded."""

from collections.abc import Hashable
from typing import Any

from unifops.plugin import Array, Framework, HostArray

_kept: dict[Hashable, Array] = {}  # for good, since a captured graph may still point to one


def constant(framework: Framework, values: HostArray, device: Any, like: Array) -> Array:
    """`values` on `device`, to be used with `like`.

    It may date from a call in inference mode, so it must not be written, returned, or saved for a backward pass.
    """
    if framework.triton is None:
        return framework.from_numpy(values, device)
    kind, _, traced = framework.describe((like,))
    if traced or kind == "cpu":
        return framework.from_numpy(values, device)
    key = framework, device, values.dtype, values.shape, values.tobytes()
    if key in _kept:
        return _kept[key]
    uploaded = framework.from_numpy(values.copy(), device)
    # An upload that is captured has not happened until its graph is replayed.
    return uploaded if framework.triton.capturing(like) else _kept.setdefault(key, uploaded)
