"""`opcheck doctor` on the machine."""

import pytest


@pytest.mark.long
def test_the_doctor_tries_things_out(command, tmp_path):
    (tmp_path / "file").touch()
    run = command("opcheck", "doctor", OPCHECK_CACHE_DIR=str(tmp_path / "file" / "below"))
    rows = {" ".join(line.split()[:3]) for line in run.output.splitlines()}
    assert {"backend torch-cpu ready", "backend cupy missing", "kernel cache missing"} <= rows
    assert "and it compiles a kernel" in run.output
    assert (run.status, "JAX installed jax" in rows) == (0, True)
