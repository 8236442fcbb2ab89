import numpy as np
import pytest

import pipeline_checks as pc

pytest.importorskip("sklearn")


@pytest.fixture(params=["tensorflow", "torch"])
def load(request):
    """Makes a loader of either framework over arrays. `change` is applied to each sample."""
    framework = pytest.importorskip(request.param)

    def of_tensorflow(arrays, change=None, shuffle=True):
        data = framework.data.Dataset.from_tensor_slices(arrays)
        data = data.shuffle(int(data.cardinality()), seed=0) if shuffle else data
        if change:
            spec = data.element_spec
            leaves = framework.nest.flatten(spec)

            def changed(*sample):
                def call(*flat):
                    packed = framework.nest.pack_sequence_as(spec, flat)
                    return [np.array(x) for x in framework.nest.flatten(change(packed))]

                types = [leaf.dtype for leaf in leaves]
                flat = framework.numpy_function(call, framework.nest.flatten(sample), types)
                shaped = map(framework.ensure_shape, flat, [leaf.shape for leaf in leaves])
                return framework.nest.pack_sequence_as(spec, list(shaped))

            data = data.map(changed)
        return data.batch(16)

    def of_torch(arrays, change=None, shuffle=True):
        def each(function, nest):
            if isinstance(nest, dict):
                return {key: function(value) for key, value in nest.items()}
            return tuple(map(function, nest))

        class Samples(framework.utils.data.Dataset):
            def __len__(self):
                return len(next(iter(arrays.values() if isinstance(arrays, dict) else arrays)))

            def __getitem__(self, index):
                sample = each(lambda array: array[index], arrays)
                return each(np.array, change(sample) if change else sample)

        seeded = framework.Generator().manual_seed(0)
        return framework.utils.data.DataLoader(Samples(), 16, shuffle, generator=seeded)

    return of_tensorflow if request.param == "tensorflow" else of_torch


@pytest.fixture
def verdict():
    """An audit's findings by code, and its warnings with a question mark."""

    def of(*args, **kwargs):
        report = pc.audit(*args, **kwargs)
        print(report)
        return [f.code for f in report.findings] + [f"{w.code}?" for w in report.warnings]

    return of
