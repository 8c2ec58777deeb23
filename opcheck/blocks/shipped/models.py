"""Whole models, at small sizes."""

from opcheck.blocks.definition import Input
from opcheck.blocks.shipped.parts import (
    ROWS,
    B,
    Blocks,
    T,
    batch_norm,
    conv,
    layer_norm,
    linear,
    lstm,
)
from opcheck.cases.space import Size

BLOCKS = Blocks("model")
_CLASSES, _HEADS = 6, 2


def _make_labels(*shape: int | str, least: int = 0) -> Input:
    return Input(shape, dtype="int64", between=(least, _CLASSES - 1))


@BLOCKS.add(x=ROWS, labels=_make_labels("batch"))
def mlp(b: B, x: T, labels: T) -> T:
    """three layers with dropout, and their loss"""
    x = b.dropout(b.relu(linear(b, "first", x, 16)), 0.25, b.training)
    logits = linear(b, "third", b.gelu(linear(b, "second", x, 8)), _CLASSES)
    return logits, b.cross_entropy(logits, labels)


@BLOCKS.add(words=_make_labels("steps", "batch"))
def language(b: B, words: T) -> T:
    """an embedding, an LSTM, and the embedding's table as the output weight"""
    table = b.parameter("table", (_CLASSES, 8), scale=1)
    return b.linear(lstm(b, b.embedding(words, table), 8)[0], table)


@BLOCKS.add(x=("steps", *ROWS), labels=_make_labels("batch", 2, least=1))
def speech(b: B, x: T, labels: T) -> T:
    """a bidirectional LSTM and CTC"""
    steps, batch, _ = x.shape
    logits = linear(b, "output", lstm(b, x, 4, bidirectional=True)[0], _CLASSES)
    logits = logits if b.dtype == "float64" else b.cast(logits, "float32")
    frames = [max(steps - n % 2, 3) for n in range(batch)]
    counts = [2 - n % 2 for n in range(batch)]
    return b.ctc_loss(b.log_softmax(logits, -1), labels, frames, counts, reduction="none")


@BLOCKS.add(x=("batch", "steps", 16))
def transformer(b: B, x: T) -> T:
    """a transformer layer with causal attention and dropout"""
    batch, steps, width = x.shape
    packed = b.linear(layer_norm(b, "first", x), b.parameter("heads", (3 * width, width)))
    heads = (
        b.permute(b.reshape(part, (batch, steps, _HEADS, -1)), (0, 2, 1, 3))
        for part in b.split(packed, width, -1)
    )
    y = b.permute(b.scaled_dot_product_attention(*heads, is_causal=True), (0, 2, 1, 3))
    x = x + b.dropout(linear(b, "merge", b.flatten(y, 2), width), 0.125, b.training)
    y = b.gelu(linear(b, "up", layer_norm(b, "second", x), 2 * width))
    return x + linear(b, "down", y, width)


@BLOCKS.add(
    x=("batch", "steps", 16),
    residual=("batch", "steps", 16),
    positions=Input(("batch", "steps"), dtype="int64", between=(0, 99)),
)
def decoder(b: B, x: T, residual: T, positions: T) -> T:
    """Llama's decoder layer: RMS norms with residuals, rotary embedding, grouped queries, SwiGLU"""
    batch, steps, width = x.shape
    head = width // _HEADS

    def project(name: str, x: T, size: int) -> T:
        return b.linear(x, b.parameter(name, (size, x.shape[-1])))

    def add_and_norm(name: str, x: T, residual: T) -> T:
        return b.add_rms_norm(x, residual, b.parameter(name, (width,), between=(0.5, 1.5)))

    x, residual = add_and_norm("first_norm", x, residual)
    packed = b.reshape(project("heads", x, width + 2 * head), (batch * steps, -1, head))
    query, key, value = b.split(packed, (_HEADS, 1, 1), 1)
    heads = (
        b.permute(b.reshape(part, (batch, steps, -1, head)), (0, 2, 1, 3))
        for part in (*b.rotary_embedding(query, key, b.flatten(positions)), value)
    )
    y = b.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    y = project("merge", b.flatten(b.permute(y, (0, 2, 1, 3)), 2), width)
    x, residual = add_and_norm("second_norm", y, residual)
    return project("down", b.silu_and_mul(project("gate_up", x, 4 * width)), width), residual


# With under 16 filters, the shortcuts make oneDNN write past its workspace and spoil later cases.
@BLOCKS.add(
    dtypes=("float64", "float32", "float16"),
    sizes={
        "batch": Size(3, least=2, most=5),
        "filters": Size(16, least=16, most=24),
        "growth": Size(1, least=1, most=2),
    },
    x=("batch", 3, 40, 40),
)
def resnet18(b: B, x: T) -> T:
    """ResNet-18, narrowed to 16 filters, which double from stage to stage at `full`"""

    def layer(name: str, x: T, channels: int, size: int, stride: int = 1) -> T:
        return batch_norm(b, f"{name}_norm", conv(b, name, x, channels, size, False, stride=stride))

    x = b.max_pool2d(b.relu(layer("stem", x, b.sizes["filters"], 7, 2)), 3, 2, 1)
    for unit in range(8):
        channels = b.sizes["filters"] * b.sizes["growth"] ** (unit // 2)
        stride = 2 if unit in (2, 4, 6) else 1
        y = b.relu(layer(f"unit{unit}a", x, channels, 3, stride))
        y = layer(f"unit{unit}b", y, channels, 3)
        x = b.relu(y + (layer(f"unit{unit}c", x, channels, 1, 2) if stride == 2 else x))
    return linear(b, "head", b.flatten(b.adaptive_avg_pool2d(x, 1), 1), _CLASSES)
