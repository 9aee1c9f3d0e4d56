"""Imported models, against ONNX Runtime. ONNX's own tests of each operator are a separate suite."""

# ruff: noqa: E501

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.compiler.rewrite import rewrite
from dragonlite.compiler.simplify import EXPANSIONS, SIMPLIFICATIONS
from dragonlite.graph.primitives.matmul import Contraction
from dragonlite.graph.walk import ancestors
from dragonlite.onnx import UnsupportedError, backend
from dragonlite.runtime.function import internals_of
from tests.support.graphs import normal

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def model_of(text, opset=18, functions="", **weights):
    head = f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1]>'
    model = onnx.parser.parse_model(f"{head} graph {text} {functions}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in weights.items()
    )
    return model


@pytest.fixture
def load(tmp_path):
    def load(*arguments, **options):
        onnx.save(model_of(*arguments, **options), tmp_path / "model.onnx")
        return dg.onnx.load(tmp_path / "model.onnx")

    return load


def theirs(model, *arrays):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def kinds_in(*outputs):
    return {type(x.op).__name__ for x in ancestors(outputs)}


# fmt: off
#: Each takes x, of shape (N, 4, H, W).
SHAPE_ARITHMETIC = {
    "flatten": "s = Shape(x) i = Constant<value = int64[1] {0}>() n = Gather(s, i) r = Constant<value = int64[3] {2, 2, -1}>() t = Concat<axis = 0>(n, r) y = Reshape(x, t)",
    "expand": "s = Shape(x) m = Constant<value = int64 {-1}>() e = Equal(s, m) o = Constant<value = int64 {1}>() t = Where(e, o, s) r = ReduceMax(x) y = Expand(r, t)",
    "halve": "s = Shape<start = 3>(x) two = Constant<value = int64 {2}>() e = Div(s, two) z = Constant<value = int64[1] {0}>() a = Constant<value = int64[1] {3}>() y = Slice(x, z, e, a)",
    "same padding": "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = \"SAME_LOWER\">(x)",
    "resize by scales": "c = Constant<value = float[4] {1, 1, 1.5, 2}>() y = Resize<mode = \"cubic\">(x, , c)",
}
THROUGH_VALUES = {
    "float sizes": "s = Shape(x) f = Cast<to = 1>(s) c = Constant<value = float[4] {1, 1, 0.7, 1.3}>() g = Mul(f, c) t = Cast<to = 7>(g) y = Resize(x, , , t)",
    "a branch on a size": "s = Shape<end = 1>(x) o = Constant<value = int64[1] {1}>() e = Equal(s, o) y = If(e) <then_branch = a () => (float[] u) { u = Neg(x) }, else_branch = b () => (float[] v) { v = Concat<axis = 1>(x, x) }>",
}
# fmt: on


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC | THROUGH_VALUES)
def test_sizes_stay_free(name, load, rng):
    text = f"(float[N, 4, H, W] x) => (float[A, B, C, D] y) {{ {(SHAPE_ARITHMETIC | THROUGH_VALUES)[name]} }}"
    model = load(text)
    inputs = model.declared_inputs() if name in SHAPE_ARITHMETIC else {"x": dg.Tensor("x")}
    call = dg.function(inputs, model(**inputs))
    for shape in (2, 4, 6, 5), (1, 4, 7, 8), (3, 4, 5, 4):
        x = normal(rng, *shape)
        assert_allclose(call(x), theirs(model_of(text), x)[0], 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("nodes", "for_7", "for_17"),
    [
        ("y = Div(d, four)", [0], [1]),
        ("m = Neg(four) y = Div(s, m)", [-1], [-4]),
        ("e = Min(d, four) y = Abs(e)", [3], [4]),
        ("e = Min(d, four) y = Slice(x, zero, e)", [0, 1, 2, 3], [0, 1, 2, 3]),
        ("e = Min(d, four) y = Range(zero, e, one)", [], [0, 1, 2, 3]),
        ("e = Sub(ten, s) q = Div(e, four) p = Concat<axis = 0>(zero, q) y = Pad(x, p)", [*range(7)], [*range(16)]),
        ("m = Neg(one) a = Neg(ten) b = Mul(a, ten) y = Slice(x, a, b, zero, m)", [0], [*range(7, -1, -1)]),
    ],
)  # fmt: skip
def test_arithmetic_on_sizes_may_go_below_zero(load, nodes, for_7, for_17):
    numbers = {"zero": 0, "one": 1, "four": 4, "ten": 10}
    text = f"(int64[N] x) => (int64[M] y) {{ s = Shape(x) d = Sub(s, ten) {nodes} }}"
    model = load(text, **{name: np.array([x]) for name, x in numbers.items()})
    inputs = model.declared_inputs()
    call = dg.function(inputs, model(**inputs))
    assert [call(np.arange(size)).tolist() for size in (7, 17)] == [for_7, for_17]


def test_a_scans_outputs_keep_their_narrow_types():
    body = "body = b (float item) => (int16 out) { out = Cast<to = 5>(item) }"
    nodes = f"s = Scan<num_scan_inputs = 1, {body}>(x) t = CastLike(x, s) y = Cast<to = 1>(t)"
    model = model_of(f"(float[2] x) => (float[2] y) {{ {nodes} }}")
    assert backend.run_model(model, np.float32([3, 40000]))[0].tolist() == [3, 40000 - 2**16]


def test_declared_sizes_that_were_compiled_in_say_so(load):
    model = load(
        f"(float[N, 4, H, W] x) => (float[A, B, C, D] y) {{ {THROUGH_VALUES['float sizes']} }}"
    )
    x = dg.Tensor("x", (None, 4, None, None))
    with pytest.raises(dg.Error, match="declare the model's inputs with no shape"):
        dg.function(x, model(x))(np.zeros((2, 4, 5, 5)))


@settings(max_examples=60)
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    st.lists(
        st.tuples(*(st.integers(*limits) for limits in [(6, 9), (2, 3), (1, 3), (0, 1), (0, 1)])),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
    st.booleans(),
)
def test_windows(kind, axes, first, second):
    sizes, kernel, strides, before, after = map(list, zip(*axes, strict=True))
    options = {"kernel_shape": kernel, "strides": strides, "pads": before + after}
    options |= (
        {"dilations": [1 + first] * len(axes)}
        if kind != "AveragePool"
        else {"count_include_pad": int(first)}
    )
    options |= {"ceil_mode": int(second)} if "Pool" in kind else {"group": 1 + second}
    rng, listed = np.random.default_rng(0), ", ".join(f"{key} = {x}" for key, x in options.items())
    x, w = normal(rng, 2, 4, *sizes), normal(rng, 4, 2 if second else 4, *kernel)
    node = f"y = {kind}<{listed}>(x{', w' * ('Conv' in kind)})"
    model = model_of(
        f"(float{list(x.shape)} x) => (float[{', '.join('?' * x.ndim)}] y) {{ {node} }}", 19, w=w
    )
    for device in "reference", "CPU":
        assert_allclose(
            backend.run_model(model, x, device)[0], theirs(model, x)[0], 1e-4, 1e-4, strict=True
        )


def test_initializers_are_parameters_but_for_settings(load, rng):
    weights = {name: abs(normal(rng, 3)) for name in ("gamma", "beta", "mean", "variance")}
    weights |= {
        "scales": np.float32([1, 1, 2]),
        "half": np.float32(0.5),
        "mask": np.float32([0, 0, 0, -np.inf]),
    }
    model = load(
        """(float[N, 3, 2] x) => (float[N, 3, 4] y) {
            a = BatchNormalization(x, gamma, beta, mean, variance) b = Resize(a, , scales)
            c = Mul(b, half) d = Add(c, mask) y = Exp(d) }""",
        **weights,
    )
    assert list(model.parameters()) == ["gamma", "beta"]
    assert list(model.state_dict()) == ["gamma", "beta", "mean", "variance"]
    x = dg.Tensor("x")
    loss = model(x).sum()
    step = dg.function(x, loss, updater=dg.updaters.SGD(0.01).minimize(loss, model))
    losses = [float(step(np.ones((2, 3, 2)))) for _ in range(3)]
    assert losses == sorted(set(losses), reverse=True)


def test_what_exporters_take_apart_is_recognised(load, rng):
    text = """(float[2, 3, 8] x) => (float[2, 3, 8] y) {
        m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes = [-1]>(p)
        w = Add(v, eps) s = Sqrt(w) n = Div(c, s)
        d = Div(n, root) e = Erf(d) f = Add(e, one) g = Mul(n, f) y = Mul(g, half) }"""
    numbers = {"two": 2, "eps": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    x = normal(rng, 2, 3, 8)
    for changed, kinds in ({}, {"Standardize", "Gelu"}), ({"two": 4, "root": 1.4}, set()):
        weights = {name: np.float32(value) for name, value in (numbers | changed).items()}
        y = load(text, 13, **weights)(x)
        assert kinds_in(y) & {"Standardize", "Gelu"} == kinds
        assert_allclose(
            dg.function([], y)(), theirs(model_of(text, 13, **weights), x)[0], atol=1e-5
        )


def test_guarded_attention_is_fused(load, rng, capsys):
    text = """(float[2, 64, 16] q, float[2, 16, 64] k, float[2, 64, 16] v, float[64, 64] mask) => (float[2, 64, 16] y) {
        s = MatMul(q, k) m = Add(s, mask) w = Softmax(m) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, v) }"""
    model, mask = load(text, zero=np.float32(0)), np.triu(np.full((64, 64), -np.inf, "f4"))
    arrays, inputs = (
        [normal(rng, *x.shape) for x in model.inputs[:3]] + [mask],
        model.declared_inputs(),
    )
    with dg.device_scope("cpu"):
        call = dg.function(inputs, model(**inputs))
    assert_allclose(
        call(*arrays), theirs(model_of(text, zero=np.float32(0)), *arrays)[0], atol=1e-5
    )
    call.explain()
    assert "Attention" in capsys.readouterr().out


LOOP = """(float[3] x, int64 most) => (float[3] y, float[T, 3] all) {{
    t = Constant<value = bool {{1}}>()
    y, all = Loop({}, t, x) <body = b (int64 i, bool c, float[3] s) => (bool on, float[3] next, float[3] out) {{
        next = Mul(s, x) out = Identity(next) top = ReduceMax<keepdims = 0>(next) on = {} }}> }}"""


@pytest.mark.parametrize(
    ("count", "condition", "steps"),
    [("four", "Identity(c)", 4), ("most", "Identity(c)", 3), ('""', "Less(top, limit)", 5)],
)
def test_loops_and_their_gradients(count, condition, steps, load):
    model = load(LOOP.format(count, condition), four=np.int64(4), limit=np.float32(50))
    inputs, x = model.declared_inputs(), np.float32([1, 2, -1.5])
    y, stack = model(**inputs)
    found = dg.function(inputs, [y, stack, dg.grad(y, inputs["x"])])(x, 3)
    powers = x ** np.arange(2, steps + 2)[:, None]
    for pair in zip(found, (powers[-1], powers, (steps + 1) * x**steps), strict=True):
        assert_allclose(*pair, 1e-5)


def test_a_branch_on_data_and_a_function_of_the_models_own(load):
    model = load(
        """(float x) => (float y) { z = Constant<value = float {0}>() c = Greater(x, z)
            y = If(c) <then_branch = a () => (float u) { u = Sqrt(x) }, else_branch = b () => (float v) { v = own.Twice(x) }> }""",
        functions='<domain: "own", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }',
    )
    x = dg.Tensor("x")
    call = dg.function(x, [y := model(x), dg.grad(y, x)])
    assert [call(4), call(-3)] == [[2, 0.25], [-6, 2]]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_a_quantised_model_runs_in_int8(per_channel, activations, tmp_path, rng):
    from onnxruntime import quantization

    text = """(float[N, 16, 6, 6] x) => (float[N, 8] y) {
        c = Conv(x, w, b) r = Relu(c) f = Flatten(r) y = Gemm<transB = 1>(f, v) }"""
    weights = {"w": normal(rng, 16, 16, 3, 3), "b": normal(rng, 16), "v": normal(rng, 8, 256)}
    onnx.save(model_of(text, **weights), path := tmp_path / "model.onnx")
    x = normal(rng, 4, 16, 6, 6)
    batches = iter([{"x": x}])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(
        path,
        path,
        reader,
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
    )
    (expected,), inputs = theirs(onnx.load(path), x), dg.Tensor("x")
    y = dg.onnx.load(path)(inputs)
    with dg.device_scope("cpu"):
        call = dg.function(inputs, y)
    assert_allclose(call(x), expected, atol=np.ptp(expected) / 200)
    nodes = ancestors(
        rewrite(
            internals_of(call).graph.form_for((x.shape,)).returned,
            [*EXPANSIONS, *SIMPLIFICATIONS],
            {},
        )
    )
    assert [x.op.precision for x in nodes if isinstance(x.op, Contraction)] == ["int8"] * 2
    assert np.abs(dg.function(inputs, dg.grad(y, inputs))(x)).mean() > 1


def test_all_that_we_lack_is_named_at_once(load):
    with pytest.raises(UnsupportedError, match=r"model\.onnx: .* lacks: Det, Unique, own\.Magic"):
        load("(float[2, 2] x) => (float[2] y) { a = Det(x) b = own.Magic(a) y = Unique(b) }")
    with pytest.raises(UnsupportedError, match="opset is 6"):
        load("(float[2] x) => (float[2] y) { y = Abs(x) }", 6)


def test_mistakes_name_the_node_or_the_input(load, tmp_path):
    model = load(
        "(float[N, K] x, int64[2] s) => (float[A, B] y) { r = Reshape(x, s) y = MatMul(r, r) }"
    )
    x = np.ones((2, 3), np.float32)
    with pytest.raises(dg.Error, match=r"model\.onnx: layer 'y' \(MatMul\)"):
        model(x, np.int64([2, 3]))
    with pytest.raises(dg.Error, match=r"input 'x' has shape \('N', 'K'\), not \(3,\)"):
        model(x[0], np.int64([2, 3]))
    with pytest.raises(dg.Error, match="give the model that input as an array"):
        model(x, dg.Tensor("s", (2,), "int64"))
    path = tmp_path / "model.onnx"
    for content in path.read_bytes()[:60], b"", b"name: 'a prototxt'":
        path.write_bytes(content)
        with pytest.raises(dg.Error, match=r"model\.onnx: .*(no valid|is empty)"):
            dg.onnx.load(path)


def test_the_backend_compiles_again_for_another_setting():
    prepared = backend.prepare(
        model_of("(float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    )
    for shape in (2, 3), (3, 2), (2, 3):
        assert prepared.run({"s": np.int64(shape), "x": np.ones(6)})["y"].shape == shape
    (y,) = backend.run_node(
        onnx.helper.make_node("Add", ["a", "b"], ["y"]), np.int8([[100], [100]])
    )
    assert (y.dtype, y.tolist()) == (np.int8, [-56])


@pytest.mark.parametrize("place", ["data", "../data", "link", "absolute"])
def test_external_data_stays_in_the_models_folder(place, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for each in tmp_path, folder:
        np.float32([1, 2]).tofile(each / "data")
    (folder / "link").symlink_to(tmp_path / "data")
    model = model_of("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([0, 0]))
    location = str(tmp_path / "data") if place == "absolute" else place
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if place == "data":
        assert dg.onnx.load(folder / "model.onnx").state_dict()["w"].tolist() == [1, 2]
    else:
        with pytest.raises(dg.Error, match="external data in its own folder"):
            dg.onnx.load(folder / "model.onnx")


def test_a_model_comes_back_with_its_names(tmp_path, rng):
    first, x = nn.Sequential(nn.Linear(3, 4, name="fc"), ops.gelu), normal(rng, 5, 3)
    dg.onnx.export(first, path := tmp_path / "model.onnx", examples=x)
    dg.onnx.export(model := dg.onnx.load(path), path)
    again = dg.onnx.load(path)
    assert (again.inputs, list(again.parameters())) == (model.inputs, ["fc/weight", "fc/bias"])
    assert_allclose(*dg.function([], [again(x[:2]), first(x[:2])])(), atol=1e-6)
