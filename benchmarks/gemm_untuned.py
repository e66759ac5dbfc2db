"""The gemm suite on shapes that the built-in choice of plan was not fitted to."""

from . import Cases, gemm


def cases() -> Cases:
    return gemm.cases((7, 48, 200, 777, 8192), [(4608, 3584), (3584, 18944), (28672, 4096), (1280, 8192), (576, 1536)])
