import runpy

runpy.run_path("setup_ops.py", run_name="__main__")
