"""Blocks on PyTorch tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opcheck.backends.base import Backend, Kernel
from opcheck.backends.blocks import BlockRunner, Body, Capture
from opcheck.backends.torch.captures import GraphedCallable, TorchCapture
from opcheck.backends.torch.kernels import KERNELS
from opcheck.blocks.layouts import Order
from opcheck.blocks.passes import CALLABLES
from opcheck.core.case import Arguments
from opcheck.core.graph import HELPERS, Graph, Node


class TorchBlocks(BlockRunner):
    def __init__(self, backend: Backend, kernels: Mapping[str, Kernel]) -> None:
        # PyTorch's kernels stand in for the helpers that a backend does not list.
        super().__init__(backend, {name: KERNELS[name] for name in HELPERS} | dict(kernels))

    def apply(self, node: Node, arguments: Arguments) -> list[Tensor]:
        if node.op.family == "recurrent":  # cuDNN's layers move their weights, which must stay put
            lists = {name: x for name, x in arguments.items() if isinstance(x, list)}
            arguments = arguments | {name: [w.clone() for w in x] for name, x in lists.items()}
        return super().apply(node, arguments)

    def permute(self, x: Tensor, order: Order) -> Tensor:
        return x.permute(order)

    def detach(self, x: Tensor) -> Tensor:
        return x.detach()

    def make_contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def make_capture_key(self, x: Tensor, with_address: bool) -> object:
        needs_history = x.requires_grad and torch.is_grad_enabled()
        return x.stride(), needs_history, with_address and x.data_ptr()

    def capture(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> Capture:
        kind = GraphedCallable if self._chosen.capture == CALLABLES else TorchCapture
        with torch.cuda.device(inputs[0].device), torch.random.fork_rng([inputs[0].device]):
            return kind(graph, body, inputs)

    def drop_captures(self) -> None:
        """Drop the captures and free their private memory pools, which nothing else can use."""
        super().drop_captures()
        torch.cuda.empty_cache()
