"""`explain` gives the route that the lowering follows, and the counts that go with it."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from oracle import coin_flips

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, TopKPattern, masks


def arrays(T=1024, S=None, N=4, K=4, dtype="bfloat16"):
    shapes = [(2, T, N, 64), *[(2, S or T, K, 64)] * 2]
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def test_a_report_prints_as_a_few_lines():
    report = jsa.explain(*arrays(), masks.causal(), device="sm_90")
    assert (report.kept_pairs, report.computed_pairs) == (8 * 1024 * 1025 // 2, 8 * 36 * 128**2)
    assert str(report) == (
        "forward:  tiles, wgmma\n"
        "backward: tiles, wgmma\n"
        "pairs:    4,198,400 kept, at most 4,718,592 computed\n"
        "scratch:  2.2 MiB"
    )


@pytest.mark.parametrize(
    ("device", "keywords", "kernels", "note"),
    [
        ("sm_80", {}, "mma", None),
        ("cpu", {}, "CPU", None),
        (jax.devices("cpu")[0], {}, "CPU", None),
        ("sm_90", {"bias": jax.ShapeDtypeStruct((1024, 1024), "float32")}, "wgmma", "NVRTC"),
        ("sm_90", {"backend": "xla"}, "plain XLA", "Plain XLA"),
    ],
)
def test_the_kernels_follow_the_device(device, keywords, kernels, note):
    report = jsa.explain(*arrays(), device=device, **keywords)
    assert report.backward_route == f"tiles, {kernels}"
    assert report.kept_pairs == report.computed_pairs == 8 * 1024**2
    assert [x[: len(note)] for x in report.notes] == [note] * bool(note)


def test_the_lowering_names_the_same_kernels_and_scratch():
    pattern = BlockPattern.from_layout(coin_flips(0, (4, 32, 32), 0.08), 32)
    for given in (pattern, masks.window(100)):
        gradient = jax.grad(lambda *x: jsa.attention(*x, given).sum(), (0, 1, 2))  # noqa: B023
        text = jax.jit(gradient).trace(*arrays()).lower(lowering_platforms=("cuda",)).as_text()
        for device, name in (("sm_80", "kernels"), ("sm_90", "hopper_kernels")):
            report = jsa.explain(*arrays(), given, device=device)
            assert {*re.findall(rf' {name} = "(\w+)"', text)} == {report.backward_route.split()[-1]}
    assert f"tensor<{report.scratch_bytes // 4 + 64}xf32>" in text


def test_counts_of_patterns():
    lists = np.random.default_rng(0).integers(-1, 1024, (1, 4, 1024, 3))
    explain, reports = partial(jsa.explain, *arrays(), device="cpu"), []
    report = explain(TopKPattern(lists, 1024, dynamic=True))
    assert (report.route, report.kept_pairs) == ("rows, CPU", 2 * (lists >= 0).sum())
    jax.eval_shape(lambda x: reports.append(explain(TopKPattern(x, 1024))), lists)
    assert (reports[0].kept_pairs, reports[0].computed_pairs) == (None, 2 * lists.size)
    shared = TopKPattern(lists[0, 0, :2], 1024, groups=np.arange(1024) % 2)
    assert explain(shared).computed_pairs == 8 * 1024 * 3
    assert jsa.explain(*arrays(T=0, S=5)).computed_pairs == 0


def test_bad_arguments_raise_as_in_attention():
    with pytest.raises(ValueError, match=r'"sm_90", got \'h100\''):
        jsa.explain(*arrays(), device="h100")
    with pytest.raises(ValueError, match="key_mask"):
        jsa.explain(*arrays(), key_mask=np.ones(3))
