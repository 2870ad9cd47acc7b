"""A second device, "sim", for a machine with no GPU. Its tensors hold real values, which the CPU computes.

Mixing it with the CPU raises as CUDA would, and whatever would make the host wait is recorded. The Triton kernels run
on it in Triton's interpreter. Autocast covers the main operations. It shows nothing of streams, NCCL or speed.
`install` lasts for the process.
"""

import os
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "sim"
WAITS = []  # the names of the operations that waited

_READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
_COPIES = {"copy_", "_to_copy"}
# From CUDA's lists for autocast.
_IN_HALF = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention")
_IN_FLOAT32 = ("layer_norm", "softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "cross_entropy_loss")
_LIBRARIES = []  # Their registrations last as long as they do.


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        made.on_host = values
        return made

    def __repr__(self):
        return f"Remote({self.on_host})"

    def __reduce_ex__(self, protocol):
        return self.on_host.detach().__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote, asked = [tensor for tensor in tensors if isinstance(tensor, Remote)], kwargs.get("device")
    if not remote and (asked is None or asked.type != NAME):
        return operation(*args, **kwargs)
    name = operation.overloadpacket.__name__
    target = asked.type if asked else args[0].device.type if name == "copy_" else NAME
    indexes = name.startswith(("index.", "index_put")) or name == "index"
    strays = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.ndim]
    if remote and strays and name not in _COPIES and not (indexes and isinstance(args[0], Remote)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu.")
    crosses = name in _COPIES and len({target, *(tensor.device.type for tensor in tensors)}) > 1
    blocks = crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))
    if blocks or name in _READS_BACK or (indexes and any(tensor.dtype == torch.bool for tensor in tensors[1:])):
        WAITS.append(name)

    args, kwargs = tree_map_only(Remote, lambda tensor: tensor.on_host, (args, kwargs))
    result = operation(*args, **{**kwargs, **({"device": torch.device("cpu")} if asked else {})})
    written = {id(tensor.on_host): tensor for tensor in remote if operation._schema.is_mutable}
    if name.startswith("_foreach") and name.endswith("_"):  # their kernels do this themselves
        torch.autograd.graph.increment_version(remote[: len(args[0])])
    if target != NAME:
        return result
    return tree_map_only(torch.Tensor, lambda x: written[id(x)] if id(x) in written else Remote(x), result)


class _Everywhere(TorchDispatchMode):
    """For the operations that make a first tensor on the device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Runtime(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """The device draws from the CPU's generator, whose state is restored anyway."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class _Interpreted:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            assert all(isinstance(arg, Remote) for arg in args if isinstance(arg, torch.Tensor)), (
                "a pointer to the host"
            )
            with _disable_current_modes():
                self.kernel[grid](*tree_map_only(Remote, lambda tensor: tensor.on_host, args), **kwargs)

        return launch


def _autocast(operation, dtype):
    def run(*args, **kwargs):
        def cast(tensor):
            return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if tensor.is_floating_point() else tensor

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            args, kwargs = tree_map_only(Remote, cast, (args, kwargs))
            return operation(*args, **kwargs)

    return run


def _install_autocast():
    _LIBRARIES.extend(torch.library.Library(space, "IMPL", "AutocastPrivateUse1") for space in ("_", "aten"))
    _LIBRARIES[0].fallback(torch.library.fallthrough_kernel)
    for names, dtype in ((_IN_HALF, None), (_IN_FLOAT32, torch.float32)):
        for name in names:
            packet, _, overload = name.partition(".")
            _LIBRARIES[1].impl(name, _autocast(getattr(getattr(torch.ops.aten, packet), overload or "default"), dtype))


def install():
    from hf_emonavi.optim.backends import batched, gpu

    os.environ.update(TRITON_INTERPRET="1", ACCELERATE_TORCH_DEVICE=f"{NAME}:0", USE_HUB_KERNELS="0")
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Runtime())
    _install_autocast()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) is a copy that the mode sees
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.data_ptr = lambda tensor: torch._C.TensorBase.data_ptr(getattr(tensor, "on_host", tensor))
    stock_kernel = gpu._kernel
    mock.patch.object(gpu, "_kernel", lambda name: _Interpreted(stock_kernel(name))).start()
    mock.patch("torch.utils.data._utils.pin_memory.pin_memory", lambda data, device=None: data).start()
    mock.patch("peft.peft_model.infer_device", return_value="cpu").start()  # safetensors cannot load to ours
    gpu.DEVICES.add(NAME)
    batched.HAS_FUSED_ADAM.add(NAME)
    _Everywhere().__enter__()
