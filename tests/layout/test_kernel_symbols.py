"""nvcc compiles a file once for the host and once for the card, and both must have the same kernels.

Where the two deduce a template's arguments differently, the build succeeds, and only a launch on a GPU fails.
"""

import re
import subprocess
import unittest

from fastdeploy_ops._runtime import library

import pytest

pytestmark = pytest.mark.host_only

LIBRARY = library.FOLDER / "libfdops.so"


def names_printed_by(*command):
    output = subprocess.run([*command, LIBRARY], check=True, capture_output=True, encoding="latin-1").stdout
    mangled = "\n".join(re.findall(r"\b_ZN5fdops4cuda\w+$", output, re.MULTILINE))
    return set(subprocess.run("c++filt", input=mangled, check=True, capture_output=True, text=True).stdout.splitlines())


def template_of(name):
    return name.partition("<")[0]


@unittest.skipUnless(library.build_record()["cuda_archs"], "this build has no CUDA kernels")
class KernelSymbolsTest(unittest.TestCase):
    def test_every_kernel_that_the_host_can_launch_is_on_the_card(self):
        on_card = names_printed_by("readelf", "--string-dump=.rodata")  # the names that are registered with CUDA
        templates = {template_of(name) for name in on_card}
        on_host = {name for name in names_printed_by("nm", "--defined-only") if template_of(name) in templates}
        self.assertTrue(on_host)
        self.assertEqual(on_host - on_card, set())
