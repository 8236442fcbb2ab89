import os

from pipeline_checks.core.patches import Patches

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's idle threads spin, and starve tests
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

pytest_plugins = ["pytester"]


def _two_cpus(tf):
    """Give TensorFlow two logical CPUs, before any dataset fixes its devices."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


Patches(on_error=print).when_imported("tensorflow", _two_cpus)
