"""Results and headers as a results file holds them, made by hand."""

from collections import Counter

PICTURE = {"shape": [2, 3], "map": ["004", "012"], "histogram": [3, 0, 0, 0, 1, 0, 1, *[0] * 7, 1]}


def result(status="pass", op="neg", case="rows=5", dtype="float32", check="parity", **fields):
    """A wrong one has a finding, which takes `symptom`, `tensor`, `text` and `error`."""
    finding = {"tensor": "output", "symptom": "value", "text": "got 1, wanted 2", "error": 0.01}
    finding |= {key: fields.pop(key) for key in [*finding, "picture"] if key in fields}
    backend = fields.pop("backend", "acme")
    own = {"id": f"{backend}:{check}:{op}:{dtype}:{case}", "op": op, "backend": backend}
    own |= {"dtype": dtype, "check": check, "status": status}
    if status in ("fail", "crash", "imprecise"):
        own |= {"findings": [finding], "budget_used": 40, "rerun": f"opcheck repro {own['id']}"}
    return own | ({"budget_used": 0.1} if status == "pass" else {}) | fields


_MENDED = {"explained_by": {"contiguous": ["input"]}}
# Two symptoms of one cause. The plainer case has the smaller error.
IGNORED_STRIDES = [
    result(),
    result("fail", case="rows=6,cols=2,input@stepped", symptom="nonfinite", **_MENDED),
    result("fail", case="input@stepped", budget_used=9, **_MENDED),
]


def lines_of(results, plan=None, device="cpu", **header):
    backends = list(dict.fromkeys(r["backend"] for r in results)) or ["acme"]
    counts = {
        b: Counter(f"{r['op']}:{r['dtype']}" for r in results if r["backend"] == b)
        for b in backends
    }
    whole = {"backends": backends, "checks": ["parity"], "level": "quick", "seed": 0}
    whole |= {"strict": False, "finds": {"cases": 0}, "kernels": {}, "toggled": counts}
    whole |= {"cases": {item: 0 for own in counts.values() for item in own}} | (plan or {})
    environment = {"backends": {name: {"device": device, "lib": "1.0"} for name in backends}}
    first = {"format": 1, "started": "2026-01-01T00:00:00+00:00", "plan": whole}
    return [first | {"environment": environment} | header, *results]
