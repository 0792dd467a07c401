"""Keeps TensorFlow off the GPU that the engine uses, and still lets the program see that GPU.

TensorFlow takes nearly all of a GPU's VRAM when it starts, and never gives it back. So it gets
the CPU alone. A script asks for GPUs to choose its settings, or to stop if there is none, and so
the questions about devices are answered here, also for a build of TensorFlow without CUDA.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from ...compat.patch import wrapped
from ...devices.registry import HOST, has_accelerator, is_host
from ...diagnostics.warn import WarnOnce
from ...dispatch.session import Session
from ..core import tf_private
from ..core.tf_private import CONTEXT, tf

_GPU = "GPU"
_declined: WeakSet[Session] = WeakSet()  # Their programs have told TensorFlow to use no GPU.


def is_in_use(session: Session) -> bool:
    """Return whether the program has a GPU, and has not told TensorFlow to leave it alone."""
    named = session.settings.device
    return session not in _declined and (has_accelerator() if named is None else not is_host(named))


def device_for(session: Session) -> torch.device:
    """Return the device on which TensorFlow's large ops are to run."""
    device = session.settings.device
    if device is None:
        device = torch.device("cuda") if is_in_use(session) else HOST
    if not is_host(device) and tf_private.holds_a_gpu():
        WarnOnce(
            "TensorFlow started before the budget, and has probably taken most of the GPU's "
            "memory. Enter the budget before TensorFlow's first op, or use `fullres run`."
        ).give()
    return device


@contextmanager
def standing_in(session: Session) -> Iterator[None]:
    reported = _ReportedGpu(session)
    with ExitStack() as hooks:
        for (owner, name), around in (
            ((CONTEXT, "ensure_initialized"), reported.start),
            ((CONTEXT, "list_physical_devices"), reported.physical_devices),
            ((CONTEXT, "list_logical_devices"), reported.logical_devices),
            ((CONTEXT, "reset_memory_stats"), reported.reset_memory_stats),
            ((CONTEXT, "get_visible_devices"), reported.visible_devices),
            ((CONTEXT, "set_visible_devices"), reported.set_visible_devices),
            ((CONTEXT, "get_device_details"), reported.details),
            ((CONTEXT, "get_memory_info"), reported.memory_info),
            (tf_private.SESSION_INIT, reported.open_session),
            (tf_private.LOCAL_DEVICES, reported.local_devices),
        ):
            hooks.enter_context(wrapped(owner, name, around))
        for name in ("memory_growth", "logical_device_configuration"):
            hooks.enter_context(wrapped(CONTEXT, f"set_{name}", partial(reported.set_option, name)))
            hooks.enter_context(wrapped(CONTEXT, f"get_{name}", partial(reported.get_option, name)))
        for module in tf_private.public_modules("sysconfig"):
            hooks.enter_context(wrapped(module, "get_build_info", reported.build_info))
        yield


class _ReportedGpu:
    """Each method takes the function that it wraps, and then that function's arguments."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.device = tf_private.physical_device("/physical_device:GPU:0", _GPU)
        self._options: dict[str, Any] = {}
        self._is_starting = False

    @property
    def exists(self) -> bool:
        named = self.session.settings.device
        return not self._is_starting and (
            has_accelerator() if named is None else not is_host(named)
        )

    def start(self, original: Any, context: Any) -> None:
        if not tf_private.has_started(context) and not self._is_starting:
            self._is_starting = True
            try:
                if self.session.settings.device is not None or has_accelerator():
                    context.set_visible_devices([], _GPU)
                return original(context)
            finally:
                self._is_starting = False
        return original(context)

    def open_session(
        self,
        original: Any,
        tf_session: Any,
        target: str = "",
        graph: Any = None,
        config: Any = None,
    ) -> None:
        is_valid = config is None or isinstance(config, tf.compat.v1.ConfigProto)
        if is_valid and (self.exists or self.session.settings.device is not None):
            given, config = config or tf_private.default_config(), tf.compat.v1.ConfigProto()
            config.CopyFrom(given)
            config.device_count[_GPU], config.allow_soft_placement = 0, True
            config.gpu_options.Clear()
        original(tf_session, target, graph, config)

    def physical_devices(self, original: Any, context: Any, device_type: str | None = None) -> Any:
        return self._with_card(original(context, device_type), device_type, True)

    def logical_devices(self, original: Any, context: Any, device_type: str | None = None) -> Any:
        devices = original(context, device_type)
        if self._is_starting or not is_in_use(self.session):
            return devices
        others = [each for each in devices if each.device_type != _GPU]
        ours = tf_private.logical_device("/device:GPU:0", _GPU)
        return [*others, ours] if device_type in (None, _GPU) else others

    def build_info(self, original: Any) -> Any:
        """Keras asks this for the order in which cuDNN takes a recurrent layer's gates."""
        if not is_in_use(self.session):
            return original()
        versions = {"cuda_version": torch.version.cuda, "cudnn_version": ""}
        return {**versions, **original(), "is_cuda_build": True, "is_rocm_build": False}

    def visible_devices(self, original: Any, context: Any, device_type: str | None = None) -> Any:
        is_visible = self.session not in _declined
        return self._with_card(original(context, device_type), device_type, is_visible)

    def set_visible_devices(
        self, original: Any, context: Any, devices: Any, device_type: str | None = None
    ) -> None:
        if not self.exists:
            return original(context, devices, device_type)
        devices = devices if isinstance(devices, list) else [devices]
        if device_type in (None, _GPU):
            (_declined.discard if self.device in devices else _declined.add)(self.session)
        if device_type != _GPU:
            original(context, [each for each in devices if each != self.device], device_type)

    def set_option(self, name: str, original: Any, context: Any, device: Any, value: Any) -> None:
        if not self.exists or device != self.device:
            return original(context, device, value)
        self._options[name] = value

    def get_option(self, name: str, original: Any, context: Any, device: Any) -> Any:
        is_ours = self.exists and device == self.device
        return self._options.get(name) if is_ours else original(context, device)

    def details(self, original: Any, context: Any, device: Any) -> Any:
        if not self.exists or device != self.device:
            return original(context, device)
        properties = torch.cuda.get_device_properties(self.session.settings.device)
        return {
            "device_name": properties.name,
            "compute_capability": (properties.major, properties.minor),
        }

    def memory_info(self, original: Any, context: Any, name: str) -> Any:
        if not self.exists or _GPU not in name.upper():
            return original(context, name)
        device = self.session.settings.device
        current, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        return {"current": current, "peak": peak}

    def reset_memory_stats(self, original: Any, context: Any, name: str) -> None:
        if not self.exists or _GPU not in name.upper():
            return original(context, name)
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.session.settings.device)

    def local_devices(self, original: Any, session_config: Any = None) -> Any:
        if not self.exists:
            return original(session_config)
        properties = torch.cuda.get_device_properties(self.session.settings.device)
        ours = tf_private.device_attributes(
            name="/device:GPU:0", device_type=_GPU, memory_limit=properties.total_memory,
            physical_device_desc=f"device: 0, name: {properties.name}, "
            f"compute capability: {properties.major}.{properties.minor}",
        )  # fmt: skip
        return [*original(tf.compat.v1.ConfigProto(device_count={_GPU: 0})), ours]

    def _with_card(self, devices: list[Any], kind: str | None, is_listed: bool) -> list[Any]:
        if not self.exists:
            return devices
        others = [each for each in devices if each.device_type != _GPU]
        return [*others, self.device] if is_listed and kind in (None, _GPU) else others
