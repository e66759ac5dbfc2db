"""check_wheel.py WHEEL FOLDER...: fails unless the CUDA wheel is complete, small, and names none of the folders."""

import json
import os
import sys
import zipfile

MAX_BYTES = 40_000_000

wheel, *folders = sys.argv[1:]
assert os.path.getsize(wheel) < MAX_BYTES, f"{wheel} has {os.path.getsize(wheel)} bytes"
with zipfile.ZipFile(wheel) as files:
    assert json.loads(files.read("fastdeploy_ops/lib/build.json"))["cuda_archs"] == ["80", "89", "90a"]
    assert "fastdeploy_ops/lib/plugin/libfdops_cuda_plugin.so" in files.namelist()
    for name in files.namelist():
        for folder in folders:
            assert os.fsencode(f"{folder}/") not in files.read(name), f"{name} holds the path {folder}"
print(f"{os.path.basename(wheel)}: {os.path.getsize(wheel) / 1e6:.1f} MB")
