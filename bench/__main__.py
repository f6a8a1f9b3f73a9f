import argparse
import importlib
import os
import sys

# Each suite is a module of this package with a function run(quick), which returns whether all answers agreed.
SUITES = (
    "scoring",
    "outputs",
    "interfaces",
    "jax_code",
    "scaling",
    "memory",
    "files",
    "fitting",
    "workflow",
    "sampling",
    "decisions",
    "families",
    "sparse",
    "errors",
    "exact",
    "studies",
    "selection",
    "wide",
    "rasters",
    "monitoring",
    "interchange",
)
GPU_SUITES = ("gpu", "gpu_jobs", "gpu_features")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time jbayes beside its peers.")
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES + GPU_SUITES)} (default: all for the device)"
    )
    parser.add_argument("--quick", action="store_true", help="small inputs, to check that everything runs")
    parser.add_argument("--seed", type=int, default=0, help="draws the random shapes")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES + GPU_SUITES):
        parser.error(f"no suite called {', '.join(unknown)}")
    # These hold the peers' BLAS to older kernels, and it reads them when NumPy is first imported.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # JAX would otherwise take most of a GPU's memory, and leave PyTorch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from bench import measure
    from jbayes.engine.plan import on_cpu

    measure.seed = arguments.seed
    print(measure.describe_machine())
    suites = arguments.suites or (SUITES if on_cpu() else GPU_SUITES)
    agreed = [importlib.import_module(f"bench.{name}").run(arguments.quick) for name in suites]
    sys.exit(0 if all(agreed) else "Some answers disagree.")


if __name__ == "__main__":
    main()
