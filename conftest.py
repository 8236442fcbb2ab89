import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

pytest_plugins = ["pytester"]
