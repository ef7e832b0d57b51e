"""The plain tensors behind a tensor subclass, which are what a bit-exact copy must read and write."""

import torch


def plain_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Map a suffix to each plain tensor inside: a DTensor's local shard, an FP8 weight's bytes and scale."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return {"": tensor.data}
    if hasattr(tensor, "to_local"):
        with torch.no_grad():
            return plain_parts(tensor.to_local())
    if "_precomputed_scale" in vars(
        tensor
    ):  # torchao's; the scale follows from the weight, and comes and goes
        return plain_parts(vars(tensor)["_tensor"])
    if hasattr(tensor, "dequantize") and type(tensor).dequantize is not torch.Tensor.dequantize:
        names = [name for name, value in vars(tensor).items() if isinstance(value, torch.Tensor)]
        names = [name for name in names if name.startswith("_") and name != "_high_precision_init_val"]
        if names:
            return {f".{name}": getattr(tensor, name).data for name in names}
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        return {
            f".{name}{suffix}": part
            for name, value in inner.items()
            for suffix, part in plain_parts(value).items()
        }
    return {"": tensor.data}
