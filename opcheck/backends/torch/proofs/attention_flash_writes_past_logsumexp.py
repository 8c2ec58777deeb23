"""With few queries and many keys, CUDA's flash attention writes past the end of its logsumexp."""

import torch

query = torch.zeros(2, 2, 3, 8, dtype=torch.float16, device="cuda")
key = torch.zeros(2, 2, 1025, 8, dtype=torch.float16, device="cuda")


class Beyond:
    """The 8 numbers after the logsumexp, in the unused rest of its 512-byte block."""

    def __init__(self):
        tensor = torch.ops.aten._scaled_dot_product_flash_attention(query, key, key)[1]
        self.address = tensor.data_ptr() + tensor.nbytes
        place = {"data": (self.address, False), "shape": (8,)}
        self.__cuda_array_interface__ = place | {"typestr": "<f4", "version": 2}


first = Beyond()
canaries = torch.as_tensor(first, device="cuda").fill_(7)
if Beyond().address != first.address:
    raise SystemExit("the second call got another block, so this shows nothing")
got = canaries.tolist()
assert got == [7.0] * 8, f"the memory after it held 7s, and now holds {got}"
