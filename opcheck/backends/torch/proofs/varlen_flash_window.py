"""Variable-length flash attention misplaces a window if there are more queries than keys."""

import torch

query, value = (torch.ones(n, 1, 8, dtype=torch.float16, device="cuda") for n in (5, 1))
starts = [torch.tensor([0, n], dtype=torch.int32, device="cuda") for n in (5, 1)]


def attend(left: int, right: int) -> list[float]:
    window = {"window_size_left": left, "window_size_right": right}
    arguments = (query, value, value, *starts, 5, 1, 0.0, False, False)
    return torch.ops.aten._flash_attention_forward(*arguments, **window)[0][:, 0, 0].tolist()


# The last query lines up with the only key, so two queries have it at most 1 to their right.
got = attend(3, 1), attend(0, -1)
assert got == ([0, 0, 0, 1, 1], [1] * 5), f"got {got}, exactly [0, 0, 0, 1, 1] and all ones"
