"""Choosing a device."""

import paddle


def best_device() -> str:
    """Returns the name of the fastest device that the ops can use here, for `paddle.set_device`."""
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        return "gpu"
    if paddle.is_compiled_with_xpu() and paddle.device.xpu.device_count():
        return "xpu"
    return "cuda_plugin" if "cuda_plugin" in paddle.device.get_all_custom_device_type() else "cpu"
