import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool

from dragonlite.proto import caffe_pb2

ROOT = Path(__file__).resolve().parents[2]


def test_enums_are_spelt_as_in_a_generated_module():
    assert (caffe_pb2.TRAIN, caffe_pb2.TEST) == (0, 1)
    assert caffe_pb2.Phase.Name(1) == "TEST"
    assert caffe_pb2.PoolingParameter.AVE == 1
    assert caffe_pb2.V1LayerParameter.LayerType.Value("CONVOLUTION") == 4


def test_defaults_are_caffes():
    layer = caffe_pb2.LayerParameter()
    assert layer.batch_norm_param.eps == pytest.approx(1e-5)
    assert layer.convolution_param.weight_filler.type == "constant"
    assert layer.data_param.backend == caffe_pb2.DataParameter.LEVELDB
    assert caffe_pb2.SolverParameter().solver_mode == caffe_pb2.SolverParameter.GPU


def test_blobs_are_packed():
    blob = caffe_pb2.BlobProto(shape={"dim": [1, 1]}, data=[1.0])
    assert blob.SerializeToString() == bytes.fromhex("2a04 0000803f 3a04 0a020101")


def test_the_default_pool_stays_free_for_another_caffe_pb2():
    assert caffe_pb2.DESCRIPTOR.pool is not descriptor_pool.Default()
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


def test_build_protos_notices_and_repairs_a_stale_descriptor_set(tmp_path):
    pytest.importorskip("grpc_tools")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    shutil.copytree(ROOT / "dragonlite/proto", tmp_path / "dragonlite/proto")

    def build_protos(*options):
        command = [sys.executable, "setup.py", "build_protos", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert build_protos("--check").returncode == 0
    with open(tmp_path / "protos/graph.proto", "a") as schema:
        schema.write("message Added {}\n")
    stale = build_protos("--check")
    assert stale.returncode != 0
    assert "stale" in stale.stderr
    assert build_protos().returncode == 0
    assert b"Added" in (tmp_path / "dragonlite/proto/schemas.binpb").read_bytes()
