"""The real cuDNN plans for an H100, which needs no driver, and NumPy executes its plans.

Only the handle and `cudnnBackendExecute` are replaced. The numbers of attributes come from
cuDNN's header, and their values from descriptors that cuDNN has accepted.
"""

import ctypes
import functools
import json
import re
from ctypes import c_int, c_int64, c_void_p

import ml_dtypes
import numpy as np

from . import convolution, cuda_api, install
from .libraries import Functions, device_array, require

#: In the undocumented form that cuDNN itself writes for CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION.
H100 = json.dumps({
    "deviceVer": 900, "deviceName": "NVIDIA H100 80GB HBM3", "multiProcessorCount": 132,
    "warpSize": 32, "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
    "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 50 << 20, "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000, "totalGlobalMem": 85520809984, "pciDeviceId": 0, "isTccDriver": 0,
    "supportCoopLaunch": 1, "cudaDeviceId": 0, "driverVer": 13000,
}).encode() + b"\0"  # fmt: skip

ELEMENTS = {
    "TYPE_INT64": c_int64,
    "TYPE_FLOAT": ctypes.c_float,
    "TYPE_BOOLEAN": ctypes.c_bool,
    "TYPE_CHAR": ctypes.c_char,
    **dict.fromkeys(("TYPE_HANDLE", "TYPE_VOID_PTR", "TYPE_BACKEND_DESCRIPTOR"), c_void_p),
}
HANDLE = 1


class Cudnn:
    def __init__(self):
        folder = install.libraries() / "cudnn"
        header = (folder / "include/cudnn_graph.h").read_text()
        found = re.findall(r"\bCUDNN_(\w+)(?: CUDNN_DEPRECATED_ENUM)?\s*=\s*(\d+)", header)
        self.enum = {name: int(value) for name, value in found}
        self.attributes = {n: name[5:] for name, n in self.enum.items() if name.startswith("ATTR_")}
        self.elements = {self.enum[name]: element for name, element in ELEMENTS.items()}
        for pattern in ("libcublasLt.so.*", "libcublas.so.*"):
            ctypes.CDLL(str(next(install.libraries().glob(f"cu13/lib/{pattern}"))))
        self.real = ctypes.CDLL(str(folder / "lib/libcudnn.so.9"))
        self.real.cudnnGetErrorString.restype = c_void_p
        #: For each descriptor, its attributes by name. Descriptors among them are such dicts too.
        self.described = {}
        self.stream = 0
        self.device = c_void_p()
        kind = self.enum["BACKEND_DEVICEPROP_DESCRIPTOR"]
        self.real.cudnnBackendCreateDescriptor(kind, ctypes.byref(self.device))
        self._set(self.device.value, "DEVICEPROP_JSON_REPRESENTATION", "CHAR", len(H100), H100)
        require(self.real.cudnnBackendFinalize(self.device) == 0, "cuDNN refused the H100")

    def _set(self, descriptor, name, kind, count, values):
        numbers = self.enum[f"ATTR_{name}"], self.enum[f"TYPE_{kind}"]
        return self.real.cudnnBackendSetAttribute(
            c_void_p(descriptor), *numbers, c_int64(count), values
        )

    def _set_device(self, descriptor, name):
        return self._set(descriptor, name, "BACKEND_DESCRIPTOR", 1, ctypes.byref(self.device))

    def create(self, result):
        c_void_p.from_address(result).value = HANDLE

    def set_stream(self, handle, stream):
        self.stream = stream or 0

    def create_descriptor(self, kind, result):
        status = self.real.cudnnBackendCreateDescriptor(kind, c_void_p(result))
        self.described[c_void_p.from_address(result).value] = {}
        return status

    def set_attribute(self, descriptor, attribute, kind, count, address):
        name = self.attributes[attribute]
        values = list((self.elements.get(kind, c_int) * count).from_address(address))
        if kind == self.enum["TYPE_BACKEND_DESCRIPTOR"]:
            values = [self.described[value] for value in values]
        self.described[descriptor][name] = values
        if kind == self.enum["TYPE_HANDLE"]:
            require(values == [HANDLE], f"cuDNN's {name} is no handle")
            planned = name == "EXECUTION_PLAN_HANDLE"
            return self._set_device(descriptor, "EXECUTION_PLAN_DEVICEPROP") if planned else 0
        if name in ("ENGINEHEUR_OPERATION_GRAPH", "ENGINE_OPERATION_GRAPH"):
            self._set_device(descriptor, name.replace("OPERATION_GRAPH", "DEVICEPROP"))
        if name == "ENGINECFG_ENGINE":  # as if heuristics had given it
            graph = values[0]["ENGINE_OPERATION_GRAPH"]
            self.described[descriptor]["ENGINEHEUR_OPERATION_GRAPH"] = graph
        return self.real.cudnnBackendSetAttribute(
            c_void_p(descriptor), attribute, kind, c_int64(count), c_void_p(address)
        )

    def get_attribute(self, descriptor, attribute, kind, most, count, address):
        pointers = c_void_p(count), c_void_p(address)
        status = self.real.cudnnBackendGetAttribute(
            c_void_p(descriptor), attribute, kind, c_int64(most), *pointers
        )
        name = self.attributes[attribute]
        if name == "ENGINEHEUR_RESULTS":
            for configuration in (c_void_p * most).from_address(address):
                self.described[configuration].update(self.described[descriptor])
        elif name == "EXECUTION_PLAN_WORKSPACE_SIZE":
            self.described[descriptor][name] = [c_int64.from_address(address).value]
        return status

    def execute(self, handle, plan, pack):
        require(handle == HANDLE, "cuDNN was given no handle")
        plan, pack = self.described[plan], self.described[pack]
        (graph,) = plan["EXECUTION_PLAN_ENGINE_CONFIG"][0]["ENGINEHEUR_OPERATION_GRAPH"]
        given = zip(
            pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True
        )
        addresses = dict(given)

        def work():
            if size := plan["EXECUTION_PLAN_WORKSPACE_SIZE"][0]:
                (address,) = pack["VARIANT_PACK_WORKSPACE"]
                device_array("cuDNN's workspace", address, np.uint8, (size,), (1,)).fill(0xFF)
            virtual = {}
            with np.errstate(all="ignore"):
                for operation in graph["OPERATIONGRAPH_OPS"]:
                    self._run(operation, functools.partial(self._tensor, addresses, virtual))

        cuda_api.enqueue(self.stream, work)

    def _tensor(self, addresses, virtual, tensor):
        (uid,), shape = tensor["TENSOR_UNIQUE_ID"], tensor["TENSOR_DIMENSIONS"]
        dtypes = {
            self.enum["DATA_FLOAT"]: np.float32,
            self.enum["DATA_HALF"]: np.float16,
            self.enum["DATA_BFLOAT16"]: ml_dtypes.bfloat16,
        }
        dtype = dtypes[tensor["TENSOR_DATA_TYPE"][0]]
        if tensor["TENSOR_IS_VIRTUAL"][0]:
            return virtual.setdefault(uid, np.full(shape, np.nan, np.float32))
        what, address = f"cuDNN's tensor {uid}", addresses.get(uid)
        array = device_array(what, address, dtype, shape, tensor["TENSOR_STRIDES"])
        require(address % tensor["TENSOR_BYTE_ALIGNMENT"][0] == 0, f"{what} is misaligned")
        return array

    def _run(self, operation, array):
        """Attributes are known here by their last word."""
        parts = {name.rpartition("_")[2]: values[0] for name, values in operation.items()}
        tensors = {role: array(x) for role, x in parts.items() if _is_tensor(x)}
        if "DESCRIPTOR" in parts:
            (mode,), x = parts["DESCRIPTOR"]["POINTWISE_MODE"], tensors["XDESC"]
            tensors["YDESC"][...] = {
                self.enum["POINTWISE_ADD"]: lambda: x + tensors["BDESC"],
                self.enum["POINTWISE_RELU_FWD"]: lambda: np.maximum(x, 0),
            }[mode]()
            return
        window = {name.removeprefix("CONVOLUTION_"): x for name, x in parts["DESC"].items()}
        plain = window["CONV_MODE"] == [self.enum["CROSS_CORRELATION"]]
        require(plain and (parts["ALPHA"], parts["BETA"]) == (1, 0), "only y = x * w is modelled")
        names = "FILTER_STRIDES", "PRE_PADDINGS", "POST_PADDINGS", "DILATIONS"
        x, w, y = (tensors.get(role, tensors.get(f"D{role}")) for role in "XWY")
        result = "x" if "DX" in tensors else "w" if "DW" in tensors else "y"
        convolution.solve(result, x, w, y, *(window[name] for name in names))


def _is_tensor(value):
    return isinstance(value, dict) and "TENSOR_UNIQUE_ID" in value


def functions() -> Functions:
    if not install.wants_libraries():
        raise OSError(f"the simulated GPU has cuDNN only with {install.CUDNN_VARIABLE}=1")
    cudnn = Cudnn()
    real = cudnn.real

    def last_error(address, size):
        real.cudnnGetLastErrorString(c_void_p(address), c_int64(size))

    return {
        "cudnnGetVersion": ("l", real.cudnnGetVersion),
        "cudnnGetErrorString": ("pi", real.cudnnGetErrorString),
        "cudnnGetLastErrorString": ("ipl", last_error),
        "cudnnCreate": ("ip", cudnn.create),
        "cudnnSetStream": ("ipp", cudnn.set_stream),
        "cudnnBackendCreateDescriptor": ("iip", cudnn.create_descriptor),
        "cudnnBackendDestroyDescriptor": (
            "ip",
            lambda x: real.cudnnBackendDestroyDescriptor(c_void_p(x)),
        ),
        "cudnnBackendFinalize": ("ip", lambda x: real.cudnnBackendFinalize(c_void_p(x))),
        "cudnnBackendSetAttribute": ("ipiilp", cudnn.set_attribute),
        "cudnnBackendGetAttribute": ("ipiilpp", cudnn.get_attribute),
        "cudnnBackendExecute": ("ippp", cudnn.execute),
    }
